"""The table has every change to PyTorch, the manual has the table, and a patch that does not fit says so."""

import ast
import math
import sys
import types
from pathlib import Path

import page
import pytest
import torch
from programs import native
from torch.export import Dim
from torch.fx.experimental import proxy_tensor

import spotweld
from spotweld._torch.api import compatibility
from spotweld._torch.patches import patching, table
from spotweld._torch.patches.patching import Kernel, Override, Shadow

PACKAGE = Path(spotweld.__file__).parent
PATCHES = [patch for patch in table.TABLE if compatibility.needs_patch(patch.name)]


def test_the_manual_has_the_table():
    assert page.PAGE.read_text() == page.text(), "run tests/python/patches/page.py"


def listed_places():
    for patch in PATCHES:
        for change in (x for x in patch.changes if not isinstance(x, Override | Shadow)):
            for owner, name in change.targets(patch.name):
                if isinstance(change, Kernel):
                    yield from ((getattr(owner, name), table) for table in ("py_kernels", "_dispatch_cache"))
                else:
                    yield owner, name


def test_every_target_exists_and_is_in_a_tensor_library():
    """But for the modules that have imported such a function by name."""
    for owner, name in listed_places():
        module = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
        assert module.split(".")[0] in ("torch", "numpy") or name in ("_get_value", "batched_nms"), (owner, name)


def pytorchs_code():
    """What is callable, or an operator's kernels, in the modules of PyTorch and Python and in their classes."""
    names = {"torch", "sympy", *sys.stdlib_module_names}
    modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] in names]
    values = [x for module in modules for x in list(vars(module).values())]
    classes = {id(x): x for x in values if issubclass(type(x), type)}.values()
    packets = [x for x in vars(torch.ops.aten).values() if type(x) is torch._ops.OpOverloadPacket]
    operators = [x for packet in packets for x in vars(packet).values() if type(x) is torch._ops.OpOverload]
    return {
        (id(owner), name): (owner, name, value)
        for owner in (*modules, *classes, *operators)
        for name, value in list(vars(owner).items())
        if callable(value) or hasattr(type(value), "__get__") or name == "py_kernels"
    }


def is_pytorchs_own(value):
    """Its own tracers change a few things too."""
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(torch.__path__[0])


def changed(before, after):
    """Without what has only been imported or cached meanwhile."""
    return {
        key: f"{getattr(owner, '__name__', owner)}.{name}"
        for key, (owner, name, value) in after.items()
        if (before[key][2] is not value if key in before else "spotweld" in type(value).__module__)
        and not is_pytorchs_own(value)
    }


WATCHERS = []


@torch.library.custom_op("patches::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@watch.register_fake
def _(x):
    if WATCHERS and proxy_tensor._CURRENT_MAKE_FX_TRACER is not None:
        WATCHERS.pop()()
    return torch.empty_like(x)


def watched(x):
    return watch(x * math.sqrt(x.shape[0]) * (type(x) is torch.Tensor))


@pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda x: spotweld.capture(watched, (x,), dynamic_shapes=[{0: Dim("n")}]),
        lambda x: native(watched, dynamic=True, fallback=True)(x),
    ],
)
def test_a_trace_changes_only_what_is_listed_and_puts_it_back(trace):
    trace(torch.ones(3))  # PyTorch sets some things up on first use.
    torch.compiler.reset()
    torch._subclasses.FakeTensorMode.cache.clear()
    before, during = pytorchs_code(), {}
    WATCHERS.append(lambda: during.update(pytorchs_code()))
    trace(torch.ones(3))
    found, listed = changed(before, during), {(id(owner), name) for owner, name in listed_places()}
    assert "Node.is_impure" in found.values()
    assert [name for key, name in found.items() if key not in listed] == []
    assert changed(before, pytorchs_code()) == {}
    assert globals()["math"] is sys.modules["math"] and "type" not in globals()


def python_files():
    return sorted(path for path in PACKAGE.rglob("*.py") if path != Path(patching.__file__))


def assignments_to_imports(source):
    """Lines that set something in an imported module or class other than Spotweld's, or that patch anything."""
    tree, imported = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origins = {(x.asname or x.name).split(".")[0]: getattr(node, "module", x.name) for x in node.names}
            imported |= {name for name, origin in origins.items() if not origin.startswith("spotweld")}
            if any("mock" in f"{name} {origin}" for name, origin in origins.items()):
                yield node.lineno

    def is_imported(node):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("vars", "getattr", "importlib.import_module"):
            return is_imported(node.args[0]) or is_imported(node.func)
        return isinstance(node, ast.Name) and node.id in imported

    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and is_imported(node.value):
            names = node.targets if isinstance(node, ast.Assign) else [node.target]
            imported |= {name.id for name in names if isinstance(name, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load) and is_imported(node):
            yield node.lineno
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            sets = function in ("setattr", "delattr") and is_imported(node.args[0])
            if sets or (function.endswith(("config.patch", ".flags", ".py_impl")) and is_imported(node.func)):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.fx.Node.is_impure = f",
        "from torch.fx import Node as N\ndef f():\n    del N.is_impure",
        "import torch\nsetattr(torch.SymInt, name, f)",
        "import torch\nop = torch.ops.aten.add.Tensor\nop.py_kernels[key] = f",
        "import importlib\nscan = importlib.import_module('torch.scan')\nvars(scan)['f'] = f",
        "import torch\nwith torch._dynamo.config.patch(x=1): pass",
        "import math\nmath.sqrt = f",
        "from unittest import mock",
    ],
)
def test_an_assignment_would_be_noticed(source):
    assert list(assignments_to_imports(source)) == [source.count("\n") + 1]


def test_no_code_sets_an_attribute_of_pytorchs_outside_the_table():
    found = [f"{path}:{line}" for path in python_files() for line in assignments_to_imports(path.read_text())]
    assert found == []


def test_a_function_that_raises_leaves_nothing_patched():
    before = [vars(owner).get(name) for owner, name in listed_places()]
    with pytest.raises(ZeroDivisionError):
        spotweld.capture(lambda x: x + 1 / 0, (torch.ones(3),), dynamic_shapes=[{0: Dim.AUTO}])
    assert all(vars(owner).get(name) is old for (owner, name), old in zip(listed_places(), before, strict=True))


FRONT_ENDS = [lambda f, x: spotweld.capture(f, (x,)), lambda f, x: native(f, fallback=True)(x)]


@pytest.mark.parametrize("run", FRONT_ENDS)
def test_a_missing_target_is_an_error(run, monkeypatch):
    monkeypatch.delattr(proxy_tensor, "_compute_proxy")
    with pytest.raises(RuntimeError, match=r"'constant sizes in bodies' does not fit .*no torch\S*\._compute_proxy"):
        run(lambda x: x + 1, torch.ones(3))
    assert isinstance(proxy_tensor.proxy_call, types.FunctionType)


@pytest.mark.parametrize("run", FRONT_ENDS)
@pytest.mark.parametrize("change", ["a target has gone", "a target takes more", "its callers pass more"])
def test_on_a_newer_pytorch_the_error_says_so(run, change, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    if change == "a target has gone":
        monkeypatch.delattr(proxy_tensor, "proxy_call")
    elif change == "a target takes more":
        monkeypatch.setattr(proxy_tensor, "proxy_call", lambda mode, op, pre_dispatch, args, kwargs, new: None)
    else:
        dispatch = lambda mode, op, _, args, kwargs=None: proxy_tensor.proxy_call(mode, op, 0, args, kwargs, "new")  # noqa: E731
        monkeypatch.setattr(proxy_tensor.ProxyTorchDispatchMode, "__torch_dispatch__", dispatch)
    message = rf"'fast recording' does not fit PyTorch 9\.0\.0: .*tested with PyTorch {compatibility.RANGE}"
    with pytest.raises(RuntimeError, match=message):
        run(lambda x: x.add_(1), torch.ones(3))


def test_on_a_newer_pytorch_the_functions_own_error_stays(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    for f in (lambda x: x.missing, lambda x: x.shape[0].missing):
        with pytest.raises((AttributeError, spotweld.CaptureError), match="no attribute 'missing'"):
            spotweld.capture(f, (torch.ones(3),), dynamic_shapes=[{0: Dim.AUTO}])
