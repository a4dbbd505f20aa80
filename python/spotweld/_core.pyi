"""The compiler and the runtime, from python/bindings."""

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol, TypeAlias

import torch

from spotweld._base import options
from spotweld._calling import routes, trees
from spotweld._runtime import contents, generating

class DType(enum.Enum):
    """Named as in torch."""

    bool = ...
    uint8 = ...
    int8 = ...
    int16 = ...
    int32 = ...
    int64 = ...
    float16 = ...
    bfloat16 = ...
    float32 = ...
    float64 = ...
    complex64 = ...
    complex128 = ...

class Size:
    """An integer that may depend on sizes known only at run time. It divides by positive ones only, rounding down."""

    def __init__(self, constant: int, /) -> None: ...
    @staticmethod
    def variable(id: int, lowest: int, highest: int, example: int, /) -> Size: ...
    @property
    def bounds(self) -> tuple[int, int]: ...
    def __neg__(self) -> Size: ...
    def __add__(self, other: Size | int, /) -> Size: ...
    def __sub__(self, other: Size | int, /) -> Size: ...
    def __mul__(self, other: Size | int, /) -> Size: ...
    def __floordiv__(self, other: Size | int, /) -> Size: ...
    def __mod__(self, other: Size | int, /) -> Size: ...
    def min(self, other: Size | int, /) -> Size: ...
    def max(self, other: Size | int, /) -> Size: ...

class Type:
    @staticmethod
    def tensor(
        dtype: DType, shape: list[Size | int], strides: list[Size | int], offset: Size | int, gpu: int, /
    ) -> Type:
        """`gpu` is an index, or -1 for the CPU."""

    @staticmethod
    def number(dtype: DType, /) -> Type: ...
    @staticmethod
    def object() -> Type: ...

class Operand:
    def __init__(self, position: int, /) -> None: ...

class RegionArgument:
    def __init__(self, position: int, /) -> None: ...

_Argument: TypeAlias = bool | int | float | str | DType | Size | Operand | RegionArgument | list[_Argument] | None

class Call:
    def __init__(
        self,
        name: str,
        arguments: dict[str, _Argument],
        operands: Sequence[int],
        results: Sequence[Type],
        aliases: Sequence[int],
        effectful: bool,
        file: str,
        line: int,
        /,
    ) -> None: ...
    def add_operand(self, value: int, /) -> None:
        """One that no argument names, for a constant of the call's region."""

    def add_region(self, region: Graph, /) -> None:
        """The next that a RegionArgument of a higher-order call names."""

class Graph:
    """Its values are ints."""

    def add_input(self, name: str, type: Type, constant: bool, /) -> int: ...
    def set_bits(self, input: int, bits: int) -> None: ...
    def why_unsupported(self, call: Call, /) -> str | None: ...
    def add_call(self, call: Call, id: int, opaque: bool, region: Graph | None) -> list[int]: ...
    def read_size(self, value: int, size: Size, is_index: bool, file: str, line: int, /) -> None:
        """From here on, `size` is what the integer `value` holds. Out of its range, an index raises IndexError."""

    def require(self, margin: Size, message: str, is_guard: bool, file: str, line: int, /) -> None:
        """Where `margin` is negative, the program raises GuardError, or else RuntimeError."""

    def collective_ids(self) -> list[int]: ...
    def set_outputs(self, outputs: Sequence[int], /) -> None: ...
    def text(self, with_locations: bool, /) -> str: ...

MAX_CONTROL_NESTING: int
MAX_RANK: int
_Parameter: TypeAlias = tuple[str, str, Any, bool, bool]  # Name, type, default, keyword-only, written.

def schemas(graph: Graph, /) -> list[tuple[str, list[_Parameter], list[str], Any]]:
    """For each higher-order call: its name, parameters, result types, and (args, kwargs) with zeros for leaves."""

def schema_text(name: str, parameters: Sequence[_Parameter], results: Sequence[str], /) -> str: ...

class GuardPages(enum.Enum):
    none = ...
    after = ...
    before = ...

class Program:
    """A compiled graph."""

    profiling: bool
    simulated_threads: int  # If positive, profiles are predictions for this many threads.
    def take_profiles(self) -> list[list[int]]:
        """For each run while `profiling` was set, the nanoseconds of each launch."""

    @property
    def target(self) -> str: ...
    @property
    def runs(self) -> int: ...
    @property
    def prepares(self) -> int:
        """How often the prepare steps have run."""

    @property
    def text(self) -> str:
        """The plan."""

    @property
    def launches(self) -> list[str]:
        """The name of each kernel that a run launches."""

    @property
    def prepare_launches(self) -> list[str]: ...
    @property
    def kernel_count(self) -> int:
        """Identical kernels count once."""

    @property
    def arena_bytes(self) -> int: ...
    @property
    def prepared_bytes(self) -> int: ...
    @property
    def opaque_ids(self) -> list[int]: ...
    @property
    def buckets(self) -> list[list[int]]:
        """For each start of a collective, its members."""

    @property
    def prepare_recipe(self) -> bytes:
        """Programs with the same recipe can share one PreparedSets."""

def operator_names() -> list[str]: ...
def describe_target(isa: str, /) -> str: ...
def compile(
    graph: Graph,
    isa: str,
    settings: options.Settings,
    guard: GuardPages,
    /,
) -> tuple[Program, bool]:
    """With whether it came from the disk cache."""

def compile_for_gpu(
    graph: Graph,
    framework: Framework,
    settings: options.Settings,
    deterministic: bool,
    use_cudnn: bool,
    /,
) -> tuple[Program, bool, list[str]]:
    """For the framework's device. Also with why each library that the program does without has refused it."""

CODE_GENERATOR: str
MAX_REPRODUCER_BYTES: int
_Step: TypeAlias = tuple[str, str, str, list[tuple[str, int]], int, int, int, list[tuple[int, bool, str]], str]

def explain(graph: Graph, program: Program, single_op_fusion: bool, /) -> list[_Step]:
    """The fields of each StepAccount in src/driver/explain.h. The program is the one compiled from the graph."""

class Statistic(enum.Enum):
    """src/quantize/survey.h describes these, and the next two classes."""

    errors = ...
    moments = ...

class Matrix:
    shape: list[int]
    strides: list[int]
    offset: int
    group: int

class Layer:
    input: int
    name: str
    is_lookup: bool
    dtype: DType
    bits: int
    bytes: int
    output: int | None
    matrix: Matrix | None

def survey(
    graph: Graph, program: Program, statistic: Statistic, corrections: list[int], settings: options.Settings, /
) -> tuple[Program, list[Layer]]:
    """A program that takes the same inputs as the graph's own, and gives its layers' statistics."""

def round_group(weights: object, moments: object, bits: int) -> None:
    """Takes dense matrices of float32 and of float64, and overwrites the first. See src/quantize/compensate.h."""

def replay(reproducer: bytes, settings: options.Settings, /) -> int:
    """Compiles it, and returns the number of kernels."""

def describe_gpu_target(name: str, /) -> str: ...
def gpu_architecture(device: int, /) -> int: ...
def raise_gpu_fault() -> None:
    """Raises the fault that a kernel has reported and no call has raised yet, if there is one."""

def save_module(
    entries: Sequence[contents.Entry],
    weights: Sequence[contents.Held],
    state: Sequence[contents.Held],
    attachments: Mapping[str, bytes],
    path: str,
    targets: list[str] | None,
    settings: options.Settings,
) -> None:
    """`state` has every tensor that any graph writes. Names are distinct across it and the weights."""

def write_file(path: str, contents: bytes, /) -> None:
    """Whole or not at all. It follows symlinks, and keeps a replaced file's owner, group, mode and ACL."""

class Module:
    """A .weld file, checked and ready to run."""

    def __init__(self, path: str, mmap: bool, /) -> None: ...
    @staticmethod
    def from_bytes(file: bytes, /) -> Module: ...
    def to_bytes(self) -> bytes: ...
    @property
    def entries(self) -> list[tuple[Any, ...]]:
        """The fields of a `FlatEntry` for each."""

    @property
    def state(self) -> list[list[str]]:
        """The names of each tensor."""

    @property
    def attachments(self) -> list[str]: ...
    def attachment(self, position: int, /) -> bytes: ...
    @property
    def functions(self) -> list[str]: ...

class Session:
    """Its functions take positions in its module's entries and state."""

    def __init__(self, module: Module, /) -> None: ...
    def copy(self) -> Session: ...
    def run(self, entry: int, arguments: tuple[object, ...], framework: Framework | None, as_torch: bool) -> list[Any]:
        """`framework` lends threads and random seeds. The results are torch tensors, or else NumPy arrays."""

    def reset(self) -> None: ...
    def get(self, position: int, as_torch: bool, /) -> Any: ...
    def set(self, values: list[tuple[int, Any]], /) -> None: ...
    def changes(self) -> list[tuple[int, bytes]]:
        """The state that may differ from the saved one, as `restore` takes it."""

    def restore(self, changes: list[tuple[int, bytes]], /) -> None: ...

class CompiledModule:
    """A module for this machine that was never a file, with the graphs from which other targets' code is made."""

    @staticmethod
    def compile(
        entries: Sequence[contents.Entry],
        weights: Sequence[contents.Held],
        state: Sequence[contents.Held],
        attachments: Mapping[str, bytes],
        isa: str,
        settings: options.Settings,
        /,
    ) -> CompiledModule: ...
    @property
    def module(self) -> Module: ...
    def save(
        self, attachments: Mapping[str, bytes], path: str, targets: list[str] | None, settings: options.Settings
    ) -> None: ...

def narrowed(graph: Graph, sizes: Sequence[tuple[int, int, int, int, int]], /) -> Graph | None:
    """Each item has an input, its dimension, and that size's least, greatest and likely value."""

class Generator:
    def __init__(self, module: Module, /) -> None: ...
    @property
    def capacity(self) -> int: ...
    def generate(
        self,
        prompt: generating.Prompt,
        settings: str,
        on_prompt: Callable[[list[list[int]]], object] | None,
        on_tokens: Callable[[list[int]], object] | None,
        framework: Framework | None,
        threads: int,
    ) -> tuple[list[list[int]], int, int, bool]:
        """The fields of a `Generated`."""

    def logits(self, prompt: generating.Prompt, count: int, framework: Framework | None, as_torch: bool) -> Any: ...
    def reset(self) -> None: ...

def find_overlap(uses: Sequence[tuple[int, int, bool]]) -> tuple[int, int] | None: ...
def guarded_bytes(count: int, guard: GuardPages, /) -> torch.Tensor: ...

class Framework:
    def __init__(self, host: object, /) -> None: ...
    def release_idle_workspaces(self) -> None: ...

class PreparedSets:
    """What prepare steps made from each set of weights that is still alive."""

    def forget(self, tensors: Iterable[torch.Tensor], /) -> None: ...
    @property
    def bytes(self) -> int: ...

class Variant:
    def __init__(
        self,
        framework: Framework,
        program: Program,
        prepared: PreparedSets,
        constants: list[object],
        calls: dict[int, Callable[[list[Any]], list[Any]] | Size],
        finish: Callable[[list[Any], list[Any]], list[Any]] | None,
        communicator: Callable[[], object] | None,
        watch: Callable[..., list[Any]],
        always_watched: bool,
    ) -> None: ...
    def __call__(self, *arguments: object) -> list[Any]:
        """This call is not watched."""
    def stop_watching(self) -> None: ...

class Trait(enum.IntEnum):
    """Bits that say what of an argument belongs to a signature, beyond its layout or type."""

    layout = ...
    by_value = ...
    by_offset = ...
    identified = ...
    written = ...
    size = ...

class Overlap(RuntimeError):
    """A written argument shares memory with an argument. Nothing has run.

    Its args are a message and the two positions.
    """

class Dispatcher:
    def __init__(
        self,
        framework: Framework,
        specialize: Callable[..., tuple[Variant | Callable[..., Any], list[int]]],
        traits: list[int],
        capacity: int,
        /,
    ) -> None: ...
    def __call__(self, *arguments: object) -> list[Any]: ...
    def call_consuming(self, arguments: list[Any], /) -> list[Any]: ...
    def admit(self, *arguments: object) -> None:
        """Specialises for the arguments, unless that is done, and runs nothing."""

class Tree:
    def __init__(self, tree: trees.Tree, /) -> None: ...
    def flatten(self, value: object, /) -> list[Any] | None: ...
    def build(self, leaves: Sequence[Any], /) -> Any: ...

class Route:
    def __init__(self, route: routes.Route, /) -> None: ...
    def gather(self, arguments: Iterable[Any], /) -> list[Any] | None:
        """The inputs, given one object for each parameter. It checks all but their dtypes and layouts."""

    def difference(self, arguments: Iterable[Any], /) -> tuple[int, int] | None:
        """The first node of the state whose guard fails, and which of its entries does, or -1."""

    def run(self, *inputs: object) -> Any: ...

class Function:
    """A call that no route takes goes to the method `_call_slowly(args, kwargs)`."""

    def __init__(self, signature: inspect.Signature, /) -> None: ...
    def _set_routes(self, routes: tuple[Route, ...], /) -> None: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

class Editor:
    """Nodes and values are ints. src/graph/editor.h documents it."""

    def __init__(self, graph: Graph, /) -> None: ...
    def nodes(self) -> list[int]: ...
    def output(self) -> int: ...
    def node(self, node: int, /) -> tuple[Any, ...]: ...
    def arguments(
        self, node: int, operand: Callable[[int], Any], region: Callable[[int], Any], /
    ) -> dict[str, Any]: ...
    def type(self, value: int, /) -> tuple[Any, ...]: ...
    def producer(self, value: int, /) -> int: ...
    def users(self, value: int, /) -> list[int]: ...
    def has_effect(self, node: int, /) -> bool: ...
    def add_input(self, name: str, type: Type, constant: bool, /) -> int: ...
    def insert(self, body: Graph, arguments: Sequence[int], before: int, /) -> list[int]: ...
    def replace(self, value: int, replacement: int, /) -> None: ...
    def set_operand(self, node: int, position: int, value: int, /) -> None: ...
    def move(self, node: int, before: int, /) -> None: ...
    def erase(self, node: int, /) -> None: ...
    def is_leaf_subgraph(self, nodes: Sequence[int], /) -> bool: ...
    def clone_subgraph(self, nodes: Sequence[int], before: int, /) -> list[int]: ...
    def remove_dead_code(self) -> int: ...
    def finish(self) -> Graph: ...

class Interest(enum.IntEnum):
    """What a `ProfileHook` knows of a function, as bits."""

    tracer = ...  # It is the tracer's own.
    standard = ...  # It is in Python's library. With no other bit, it stays new code, except where the tracer calls it.
    builtins = ...  # Report its calls of C functions.
    locals = ...  # Also report when it starts, ends or calls a C function.
    results = ...  # Also report what its calls of functions with `builtins` return.
    foreign = ...  # Count its calls.

class ProfileHandler(Protocol):
    def on_new_code(self, frame: FrameType, /) -> None: ...
    def on_builtin(self, frame: FrameType, function: Any, /) -> None: ...
    def on_locals(self, frame: FrameType, /) -> None: ...
    def on_result(self, result: Any, /) -> None: ...
    def on_skipped_return(self) -> None: ...

class ProfileHook:
    """A hook like those of `sys.setprofile`, which reports only what its handler has an interest in."""

    def __init__(self, handler: ProfileHandler, /) -> None: ...
    @property
    def foreign_calls(self) -> int:
        """Those that have ended."""

    def install(self) -> None:
        """For this thread."""

    def set_interest(self, frame: FrameType, interest: int, /) -> None:
        """For every frame with this one's code and globals."""

    def mute_builtin(self, function: Any, /) -> None:
        """No longer reports this C function, or this method for any instance of its class."""

    def __call__(self, frame: FrameType, event: str, argument: Any, /) -> None: ...
    def skip(self, frame: FrameType, /) -> None:
        """Reports nothing until the frame returns."""

def unprofiled(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls the function without a `ProfileHook`, under which Python runs more slowly."""
