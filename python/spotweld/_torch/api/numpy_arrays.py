"""What a trace gives a function in place of a NumPy array. It computes with PyTorch's implementation of NumPy."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from spotweld._base.nests import leaves
from spotweld._base.silence import without_warnings
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.symints import Symbolic, example

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_METHODS = [
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *"lt le gt ge eq ne neg pos abs invert getitem setitem".split(),  # noqa: SIM905
]


def is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) or type(value) is TracedArray


def tensor_of(array: Any) -> torch.Tensor | None:
    """It shares the array's memory if a tensor can. None if no tensor has such a dtype."""
    if type(array) is TracedArray:
        return array.tensor
    if array.dtype.name not in _DTYPES or not array.dtype.isnative:
        return None
    suits = array.flags.writeable and array.flags.aligned and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if suits else array.copy())


def array_of(tensor: Any, is_scalar: bool = False) -> Any:
    if isinstance(tensor, FunctionalTensor):
        return TracedArray(tensor, is_scalar)
    if not isinstance(tensor, torch.Tensor):
        return tensor
    array = tensor.numpy(force=True)
    return array[()] if is_scalar else array


def _replace(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) is dict:
        return {key: _replace(function, item) for key, item in nest.items()}
    if type(nest) is slice:
        return slice(*_replace(function, (nest.start, nest.stop, nest.step)))
    return type(nest)(_replace(function, item) for item in nest) if type(nest) in (list, tuple) else function(nest)


def _for_torch(value: Any) -> Any:
    numpy, own = sys.modules["numpy"], importlib.import_module("torch._numpy")
    if type(value) is TracedArray:
        return own.ndarray(value.tensor)
    if isinstance(value, torch.Tensor):
        raise Untraceable("it mixes a tensor with a NumPy array; convert that with torch.from_numpy")
    if isinstance(value, numpy.ndarray | numpy.generic):
        return own.ndarray(torch.tensor(numpy.array(value)))
    is_dtype = isinstance(value, numpy.dtype) or (isinstance(value, type) and issubclass(value, numpy.generic))
    return numpy.dtype(value).name if is_dtype else value


def _for_numpy(value: Any) -> Any:
    if type(value) is not TracedArray:
        return example(value) or 0 if isinstance(value, Symbolic) else value
    zeros = sys.modules["numpy"].zeros(_replace(_for_numpy, value.shape), value.dtype)
    return zeros[()] if value.is_scalar else zeros


def _like(made: Any, model: Any, name: str) -> Any:
    """`model` is what NumPy itself has made of zeros."""
    numpy = sys.modules["numpy"]
    if isinstance(made, list | tuple) and isinstance(model, list | tuple):
        items = [_like(*pair, name) for pair in zip(made, model, strict=True)]
        return getattr(type(model), "_make", type(model))(items)
    if not isinstance(made, importlib.import_module("torch._numpy").ndarray):
        return made
    result = TracedArray(made.tensor, isinstance(model, numpy.generic))
    if not isinstance(model, numpy.ndarray | numpy.generic) or (result.dtype, result.ndim) != (model.dtype, model.ndim):
        raise Untraceable(f"PyTorch gives NumPy's {name} another dtype or shape; use PyTorch's own function")
    return result


def _compute(name: str, ours: Callable[..., Any] | None, theirs: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`theirs`, which is NumPy's own, runs on zeros. That gives its errors and its dtypes."""
    converted = _replace(_for_torch, (args, kwargs))
    written = [*leaves(kwargs.get("out")), *args[:1] * (name in ("copyto", "put", "putmask", "place"))]
    if ours is None or any(type(x) is sys.modules["numpy"].ndarray for x in written):
        raise Untraceable(f"it gives a traced array to NumPy's {name}; use PyTorch's functions")
    zeros = _replace(_for_numpy, (args, kwargs))
    with sys.modules["numpy"].errstate(all="ignore"), without_warnings():
        model = theirs(*zeros[0], **zeros[1])
    try:
        return _like(ours(*converted[0], **converted[1]), model, name)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise Untraceable(f"PyTorch's form of NumPy's {name} fails ({error})") from None


def _method(name: str) -> Callable[..., Any]:
    def on(array: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    def method(self: "TracedArray", /, *args: Any, **kwargs: Any) -> Any:
        if self.is_scalar and name.strip("_") in (f"i{operation}" for operation in _ARITHMETIC):
            return NotImplemented  # A scalar never changes.
        return _compute(name, on, on, (self, *args), kwargs)

    return method


class TracedArray:
    __slots__ = ("is_scalar", "tensor")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: torch.Tensor, is_scalar: bool = False) -> None:
        self.tensor, self.is_scalar = tensor, is_scalar

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return self.dtype.type if self.is_scalar else sys.modules["numpy"].ndarray

    @property
    def dtype(self) -> Any:
        return sys.modules["numpy"].dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.dim()

    @property
    def size(self) -> Any:
        return self.tensor.numel()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (TracedArray(part, self.ndim == 1) for part in self.tensor.unbind())

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise Untraceable("it needs the values of a NumPy array, which a program has only when it runs")

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "real", "imag", "itemsize"):
            return _compute(name, operator.attrgetter(name), operator.attrgetter(name), (self,), {})
        if name.startswith("_") or not hasattr(sys.modules["numpy"].ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if not callable(getattr(importlib.import_module("torch._numpy").ndarray, name, None)):
            raise Untraceable(f"it uses the {name!r} of a NumPy array")
        return functools.partial(_method(name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        own = getattr(importlib.import_module("torch._numpy"), ufunc.__name__, None) if method == "__call__" else None
        if isinstance(kwargs.get("out"), tuple) and len(kwargs["out"]) == 1:
            kwargs["out"] = kwargs["out"][0]
        return _compute(ufunc.__name__, own, ufunc, args, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        own: Any = importlib.import_module("torch._numpy")
        for name in (*function.__module__.split(".")[1:], function.__name__):
            own = getattr(own, name, None)
        return _compute(function.__name__, own, function, args, kwargs)


for _name in _METHODS:
    setattr(TracedArray, f"__{_name}__", _method(f"__{_name}__"))


def from_numpy(usual: Callable[..., Any], array: Any) -> Any:
    return array.tensor.detach() if type(array) is TracedArray and not array.is_scalar else usual(array)


def convert(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For NumPy's functions that make arrays, which ask no argument for its own version."""
    if not any(type(leaf) is TracedArray for leaf in leaves(args)):
        return usual(*args, **kwargs)
    own = getattr(importlib.import_module("torch._numpy"), usual.__name__)
    return _compute(usual.__name__, own, usual, args, kwargs)
