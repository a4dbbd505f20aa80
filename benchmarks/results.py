"""What a run measured, and the JSON file that collects it."""

import dataclasses
import json
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Memory:
    """In bytes."""

    arena: int
    live_peak: int
    prepared: int
    weights: int


@dataclasses.dataclass
class Row:
    group: str
    name: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # All from one interleaved measurement.
    failures: dict[str, str] = dataclasses.field(default_factory=dict)  # Why a contender has no time.
    memory: dict[str, Memory] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[str, int] = dataclasses.field(default_factory=dict)  # Of a training step.
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # Relative to eager's float32 results.
    peak_flops: float = 0.0  # In a second.
    peak_operations: float = 0.0  # The same for a row in int8 or bfloat16.
    traffic_bytes: int = 0  # What a call must read and write, in a prediction.
    machine: str = ""
    command: str = ""


def load(path: Path) -> list[Row]:
    if not path.exists():
        return []
    try:
        return [
            Row(**row | {"memory": {name: Memory(**sizes) for name, sizes in row["memory"].items()}})
            for row in json.loads(path.read_text())
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"{path} is not a file of benchmark results: {error!r}") from error


def replace_file(path: Path, text: str) -> None:
    """An interruption leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def store(path: Path, row: Row) -> None:
    """Replaces the whole of an earlier row for this workload, because times from two runs cannot be compared."""
    rows = {(each.group, each.name): each for each in [*load(path), row]}
    replace_file(path, json.dumps([dataclasses.asdict(each) for each in rows.values()], indent=1) + "\n")
