"""A shorter way through functionalisation's Python half, for ATen's plain operators on traced tensors.

PyTorch's way flattens the arguments five times, and asks again at every call what kind of operator it has. That takes
longer than all the layers below it. The C++ half, which does the work, is the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from spotweld._torch.api.operators import Operator, gives_tensors, is_operator

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.Functionalize
_KEY_SET = torch._C.DispatchKeySet(_KEY)
_SPECIAL = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_torch: Any = torch  # Its stubs lack some of these.


@functools.cache
def _is_plain(op: Operator) -> bool:
    if op.namespace != "aten" or op in _SPECIAL or torch.Tag.inplace_view in op.tags or op._can_decompose():
        return False
    return gives_tensors(op) and (
        not op._schema.is_mutable or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY)
    )


@functools.cache
def _has_aliases(op: Operator) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def _unwrap(argument: Any) -> Any:
    if type(argument) is FunctionalTensor:
        _torch._functionalize_sync(argument.elem)
        return argument.elem
    return [_unwrap(item) for item in argument] if isinstance(argument, list | tuple) else argument


def _wrap(mode: Any, result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([_wrap(mode, item) for item in result])
    return FunctionalTensor(result, mode) if result is not None and _torch._is_functional_tensor(result) else result


def functionalize(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if types != (FunctionalTensor,) or not is_operator(op) or not _is_plain(op):
        return usual(mode, op, types, args, kwargs)
    inner_args, inner_kwargs = _unwrap(args), {name: _unwrap(value) for name, value in kwargs.items()}
    included = torch._C._dispatch_tls_local_include_set() | _KEY_SET
    excluded = torch._C._dispatch_tls_local_exclude_set().remove(_KEY) - FunctionalTensor._extra_dispatch_keys
    with torch._C._ForceDispatchKeyGuard(included, excluded):
        reapplied_views = _torch._functionalize_enable_reapply_views(True)
        try:
            result = _wrap(mode, op._op_dk(_KEY, *inner_args, **inner_kwargs))
        finally:
            _torch._disable_functionalization()
            _torch._functionalize_enable_reapply_views(reapplied_views)
    return return_and_correct_aliasing(op, args, kwargs, result) if _has_aliases(op) else result
