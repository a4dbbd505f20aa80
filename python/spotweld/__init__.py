"""Spotweld compiles PyTorch programs into fused native kernels: `torch.compile(model, backend="spotweld")`."""

__version__ = "0.1.0"
__all__ = ["CaptureError", "FallbackWarning", "GuardError", "InternalError", "UnsupportedError"]


class UnsupportedError(RuntimeError):
    """Something would have run in eager, and the option `fallback=False` forbids that."""


class CaptureError(RuntimeError):
    """`capture` met Python code that no graph can stand for, such as a branch on a tensor's value."""


class GuardError(RuntimeError):
    """A program was called with something that it was not captured for. Nothing has run."""


class InternalError(RuntimeError):
    """A bug in Spotweld. Nothing was changed, and later calls still work."""


class FallbackWarning(UserWarning):
    """Some or all of a graph runs in eager. The results are right, but may come slowly."""
