"""What is too large to compile. These are refused whatever the option `fallback` says."""

from spotweld._base.errors import UnsupportedError

# A training step of a model with a hundred layers has about 50,000.
MAX_OPERATORS = 200_000
# For one entry of a saved file. It is enough for each power of two, and for each of a few small sizes.
MAX_VARIANTS = 64


class TooLarge(UnsupportedError):
    pass


def check_operator_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise TooLarge(
            f"the graph has more than the {MAX_OPERATORS:,} operators that Spotweld takes. Tracing unrolls Python's "
            "loops: write a long one with while_loop or scan, or compile only its body."
        )
