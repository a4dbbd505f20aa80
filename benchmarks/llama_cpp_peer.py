"""llama.cpp as a peer for generation, through its C API. It needs `pip install llama-cpp-python gguf`."""

import ctypes
import importlib
import importlib.util
import time
import weakref
from pathlib import Path
from typing import Any

import torch

_BATCH = 512  # Tokens in one call, which is also llama.cpp's default.
_OUTSIDE_LAYERS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))


def version() -> str:
    return f"llama-cpp-python {_api().__version__}"


def _api() -> Any:
    api: Any = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and b"AVX2 = 1" not in api.llama_print_system_info():
        raise RuntimeError("this build of llama.cpp does not use AVX2, so its speed would mislead")
    return api


def _as_gguf_tensor(name: str, weight: torch.Tensor, head_size: int) -> tuple[str, torch.Tensor]:
    module = name.removesuffix(".weight")
    if module in _OUTSIDE_LAYERS:
        return f"{_OUTSIDE_LAYERS[module]}.weight", weight
    layer, _, part = module.removeprefix("model.layers.").partition(".")
    if part.endswith(("q_proj", "k_proj")):  # Rotary embedding pairs row i of a head with row i + 1 there.
        pairs = torch.stack(weight.unflatten(0, (-1, head_size)).chunk(2, dim=1), dim=2)
        weight = pairs.flatten(0, 2)
    return f"blk.{layer}.{_IN_A_LAYER[part]}.weight", weight


def _convert(model: Any, path: Path) -> None:
    """Writes a Llama's float32 weights, with no vocabulary, since only token ids are used."""
    config = model.config
    writer = importlib.import_module("gguf").GGUFWriter(path, "llama")
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])
    writer.add_string("tokenizer.ggml.model", "none")
    for name, parameter in model.named_parameters():
        renamed, weight = _as_gguf_tensor(name, parameter.detach(), config.head_dim)
        writer.add_tensor(renamed, weight.numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


class Peer:
    """One of llama.cpp's formats, with a context for each of its two attention kernels. The faster one counts."""

    def __init__(self, model: Any, weights: str, max_length: int, folder: Path) -> None:
        self._api = api = _api()
        self._vocabulary = model.config.vocab_size
        source, path = folder / "float32.gguf", folder / f"{weights}.gguf"
        if not source.exists():
            _convert(model, source)
        quantizing = api.llama_model_quantize_default_params()
        quantizing.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{weights}")
        if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(quantizing)):
            raise RuntimeError(f"llama.cpp could not quantise to {weights}")
        self.file_bytes = path.stat().st_size
        loaded = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not loaded:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._contexts = []
        for attention in (api.LLAMA_FLASH_ATTN_TYPE_DISABLED, api.LLAMA_FLASH_ATTN_TYPE_ENABLED):
            settings = api.llama_context_default_params()
            settings.n_ctx, settings.flash_attn_type = max_length, attention
            settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
            self._contexts.append(api.llama_init_from_model(loaded, settings))
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, self._free, api, loaded, self._contexts, self._batch)

    @staticmethod
    def _free(api: Any, model: Any, contexts: list[Any], batch: Any) -> None:
        api.llama_batch_free(batch)
        for context in contexts:
            api.llama_free(context)
        api.llama_model_free(model)

    def _read(self, context: Any, tokens: list[int], start: int, all_logits: bool = False) -> None:
        if start == 0:
            self._api.llama_memory_clear(self._api.llama_get_memory(context), False)
        batch = self._batch
        for first in range(0, len(tokens), _BATCH):
            part = tokens[first : first + _BATCH]
            batch.n_tokens = len(part)
            for k, token in enumerate(part):
                batch.token[k], batch.pos[k], batch.n_seq_id[k], batch.seq_id[k][0] = token, start + first + k, 1, 0
                batch.logits[k] = all_logits or first + k == len(tokens) - 1
            if status := self._api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode failed with status {status}")

    def seconds(self, prompts: torch.Tensor, steps: int) -> tuple[float, float]:
        """For reading the one prompt, and for the steps after it. Nothing is sampled, which favours llama.cpp."""
        (prompt,) = prompts.tolist()
        times = []
        for context in self._contexts:
            start = time.perf_counter()
            self._read(context, prompt, 0)
            read = time.perf_counter()
            for step in range(steps):
                self._read(context, [prompt[step % len(prompt)]], len(prompt) + step)
            times.append((read - start, time.perf_counter() - read))
        return min(reading for reading, _ in times), min(stepping for _, stepping in times)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        assert len(tokens) <= _BATCH
        self._read(self._contexts[0], tokens.tolist(), 0, all_logits=True)
        address = ctypes.addressof(self._api.llama_get_logits(self._contexts[0]).contents)
        floats = (ctypes.c_float * (len(tokens) * self._vocabulary)).from_address(address)
        return torch.frombuffer(floats, dtype=torch.float32).view(len(tokens), -1).clone()
