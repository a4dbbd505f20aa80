"""The one module that imports transformers. The others take its names from here."""

try:
    import transformers
except ImportError as error:
    raise ImportError(f"for_generation needs the transformers package, which cannot be imported: {error}") from None

from transformers import cache_utils as caches
from transformers import masking_utils as masks
from transformers import modeling_outputs as outputs
from transformers.generation import logits_process as processors
from transformers.generation import stopping_criteria as criteria
from transformers.generation import utils as generation
from transformers.utils.generic import ModelOutput

__all__ = ["ModelOutput", "caches", "criteria", "generation", "masks", "outputs", "processors", "transformers"]
