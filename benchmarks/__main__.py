"""Measures Spotweld beside eager, Inductor, ONNX Runtime, OpenVINO and the machine's limits."""

import argparse
import gc
import math
import shlex
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import experiments, generation, machine, many_cores, precision, results, tables, training
from benchmarks.results import Row
from benchmarks.workloads import GROUPS, Workload, seeded

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
DEFAULT_SECONDS = 1.5
BUILDERS = {(group, builder.__name__): builder for group, builders in GROUPS.items() for builder in builders}
_REPEATING = ("scaling", "threads", "cores", "int8", "bfloat16")  # They repeat other groups' workloads.


def select(name: str) -> list[tuple[str, str]]:
    """The rows that a group, a workload or `group:workload` stands for."""
    keys = [
        (group, workload)
        for group, workload in BUILDERS
        if name in (group, f"{group}:{workload}") or (name == workload and group not in _REPEATING)
    ]
    keys = keys or [key for key in BUILDERS if key[1] == name]
    if not keys:
        raise argparse.ArgumentTypeError(f"unknown workload or group {name!r}; --help lists them")
    return keys


def parse_arguments() -> argparse.Namespace:
    groups = [f"{group}: {' '.join(builder.__name__ for builder in builders)}" for group, builders in GROUPS.items()]
    groups.append("generation: see ./dev bench generation --help")
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="\n".join(textwrap.fill(group, 100, subsequent_indent="    ") for group in groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a group, a workload or GROUP:WORKLOAD (default: all groups)")
    add("--with", dest="contenders", metavar="LIST", help=f"some of {','.join(tables.CONTENDERS)}; eager always runs")
    add(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help="the least time spent timing a row (default: %(default)s)",
    )
    add("--results", type=Path, default=ROOT / "build" / "bench.json", metavar="FILE", help="default: build/bench.json")
    add("--report", action="store_true", help="rewrite docs/performance.md from the results; alone, measure nothing")
    options = parser.parse_args()

    words = ["./dev", "bench", *options.names]
    words += ["--with", options.contenders] if options.contenders else []
    words += ["--seconds", f"{options.seconds:g}"] if options.seconds != DEFAULT_SECONDS else []
    options.command = shlex.join(words)
    options.contenders = options.contenders.split(",") if options.contenders else list(tables.CONTENDERS)
    if unknown := [name for name in options.contenders if name not in tables.CONTENDERS]:
        parser.error(f"unknown contender {unknown[0]!r}; the contenders are {', '.join(tables.CONTENDERS)}")
    if not 0 <= options.seconds < math.inf:
        parser.error(f"--seconds must be finite and not negative, not {options.seconds}")
    try:
        names = options.names or ([] if options.report else GROUPS)
        options.keys = list(dict.fromkeys(key for name in names for key in select(name)))
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    return options


@torch.no_grad()
def measure(row: Row, builder: Callable[..., Workload], contenders: Sequence[str], seconds: float) -> None:
    # The last row's programs go, with their weights, and no longer count towards Dynamo's limit on recompiling.
    torch.compiler.reset()
    gc.collect()
    with experiments.noting_failure(row, "the whole row"):
        match row.group:
            case "scaling":
                experiments.scale_up(row, builder, seconds)
            case "threads":
                experiments.add_thread(row, seeded(builder), seconds)
            case "cores":
                many_cores.predict(row, seeded(builder))
            case "training":
                training.compare(row, seeded(builder), contenders, seconds)
            case "int8" | "bfloat16":
                precision.compare(row, seeded(builder), contenders, seconds)
            case _:
                experiments.compare(row, seeded(builder), contenders, seconds)


def write_report(path: Path) -> None:
    from benchmarks import plot  # Only the report needs matplotlib.

    stored = {(row.group, row.name): row for row in results.load(path)}
    rows = [stored[key] for key in BUILDERS if key in stored]
    if not rows:
        raise SystemExit(f"{path} holds no results; run ./dev bench first")
    text = tables.render(rows)
    if compared := [row for row in rows if row.group in tables.COMPARISONS and row.seconds]:
        picture = PAGE.with_suffix(".svg")
        results.replace_file(picture, plot.as_svg(plot.draw(compared)))
        text = f"![Each contender's speed-up over eager]({picture.name})\n\n{text}"
    results.replace_file(PAGE, tables.splice(PAGE.read_text(encoding="utf-8"), text))
    print(f"Wrote {len(rows)} rows to {PAGE.relative_to(ROOT)}")


def main() -> None:
    if sys.argv[1:2] == ["generation"]:
        generation.main(sys.argv[2:])
        return
    options = parse_arguments()
    results.load(options.results)  # A damaged file is refused now, and not after the first long compile.
    rows = []
    for group, name in options.keys:
        row = Row(group, name, machine=machine.describe(), command=options.command)
        measure(row, BUILDERS[group, name], options.contenders, options.seconds)
        results.store(options.results, row)
        rows.append(row)
        figures = [f"{key} {seconds * 1e3:.3g} ms" for key, seconds in row.seconds.items() if key[:4] != "fma "]
        print(f"{group}:{name}:", ", ".join(figures + [f"{key} failed" for key in row.failures]), flush=True)
    if rows:
        print(f"\n{tables.render(rows)}")
    if options.report:
        write_report(options.results)
    if any(not row.seconds or any(name.startswith(("spotweld", "capture")) for name in row.failures) for row in rows):
        raise SystemExit("Spotweld has no time for some rows; see the failures above")


if __name__ == "__main__":
    main()
