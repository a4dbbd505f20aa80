"""What the generation benchmark measured: its JSON file, its tables and its plot of quality against speed."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import results, tables

PAGE = Path(__file__).parents[1] / "docs" / "generation-speed.md"
HEADINGS = {"prompt": "Prompt of 512", "generating": "Generating", "deep": "After 2,048 tokens", "batch": "Batch of 8"}
_ENGINES = {"eager": ("Eager", "#555555"), "spotweld": ("Spotweld", "#0072B2"), "llama.cpp": ("llama.cpp", "#D55E00")}
_RIVALS = {"spotweld:int8": "llama.cpp:Q8_0", "spotweld:int4": "llama.cpp:Q4_0"}
_EXACT = 1e-6  # A divergence below this is float32's own rounding.


@dataclasses.dataclass(frozen=True)
class Entry:
    tokens_a_second: dict[str, float]  # By column.
    file_bytes: int
    divergence: float


@dataclasses.dataclass(frozen=True)
class Run:
    model: str
    entries: dict[str, Entry]  # By contender.
    read_bytes_a_second: float
    machine: str
    command: str


def load(path: Path) -> dict[str, Run]:
    if not path.exists():
        return {}
    try:
        return {
            name: Run(**run | {"entries": {key: Entry(**entry) for key, entry in run["entries"].items()}})
            for name, run in json.loads(path.read_text()).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"{path} is not a file of generation results: {error!r}") from error


def store(path: Path, runs: Mapping[str, Run]) -> None:
    results.replace_file(path, json.dumps({name: dataclasses.asdict(run) for name, run in runs.items()}, indent=1))


def _label(contender: str) -> str:
    engine, weights = contender.split(":")
    return f"{_ENGINES[engine][0]}, {weights}"


def _rate(run: Run, contender: str, column: str) -> str:
    rate = run.entries[contender].tokens_a_second.get(column)
    if rate is None:
        return ""
    rival = run.entries.get(_RIVALS.get(contender, ""))
    if rival is None or column not in rival.tokens_a_second:
        return f"{rate:,.0f}"
    return f"{rate:,.0f} ({rate / rival.tokens_a_second[column]:.2f}x)"


def table(run: Run) -> str:
    lines = [["Tokens a second", *HEADINGS.values(), "MB", "KL divergence"], ["---", *["--:"] * (len(HEADINGS) + 2)]]
    for contender, entry in run.entries.items():
        rates = [_rate(run, contender, column) for column in HEADINGS]
        quality = "0" if entry.divergence < _EXACT else f"{entry.divergence:.2g}"
        lines.append([_label(contender), *rates, f"{entry.file_bytes / 1e6:,.0f}", quality])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(runs: Sequence[Run]) -> str:
    return "\n\n".join(
        f"### {run.model}\n\n{table(run)}\n\n{run.machine}. "
        f"Memory was read at {run.read_bytes_a_second / 1e9:.0f} GB/s.\n\n```sh\n{run.command}\n```"
        for run in runs
    )


def draw(runs: Sequence[Run]) -> str:
    """As SVG. Exact contenders lie on the bottom edge."""
    from matplotlib.figure import Figure  # Only the report needs matplotlib.

    from benchmarks.plot import as_svg

    figure = Figure(figsize=(8, 4), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        for contender, entry in run.entries.items():
            place = entry.tokens_a_second["generating"], entry.divergence if entry.divergence >= _EXACT else 0
            colour = _ENGINES[contender.split(":")[0]][1]
            axes.plot(*place, "o", color=colour, clip_on=False)
            text = f"{_label(contender).replace(', ', chr(10))}\n{entry.file_bytes / 1e6:,.0f} MB"
            axes.annotate(text, place, (0, 6), textcoords="offset points", ha="center", color=colour, fontsize=8)
        axes.set_yscale("symlog", linthresh=1e-3)
        axes.set_ylim(0, 5 * max(1e-3, *(entry.divergence for entry in run.entries.values())))
        axes.set_xlim(0, 1.15 * max(entry.tokens_a_second["generating"] for entry in run.entries.values()))
        axes.set_title(run.model)
        axes.set_xlabel("Tokens generated a second (further right is faster)")
        axes.set_ylabel("KL divergence from float32 (lower is better)")
        axes.grid(color="0.92")
    return as_svg(figure)


def write_page(runs: Sequence[Run]) -> None:
    picture = PAGE.with_suffix(".svg")
    results.replace_file(picture, draw(runs))
    text = f"![Quality against speed]({picture.name})\n\n{render(runs)}"
    results.replace_file(PAGE, tables.splice(PAGE.read_text(encoding="utf-8"), text))
    print(f"Wrote docs/{PAGE.name}")
