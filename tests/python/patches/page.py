"""Writes the table of patches into docs/patches.md, when it is run as a script."""

import itertools
from pathlib import Path

from spotweld._torch.patches.patching import Override, Shadow, Stage
from spotweld._torch.patches.table import TABLE

PAGE = Path(__file__).parents[3] / "docs" / "patches.md"
START = "<!-- The rest is written by tests/python/patches/page.py. -->\n"

# A patch is listed under the first heading that has all its stages.
HEADINGS = {
    "In Spotweld's tracer": Stage.TRACER,
    "In AOTAutograd": Stage.AOT | Stage.SHARING,
    "In every trace": Stage.TRACER | Stage.AOT,
    "While your function runs under `capture`": Stage.CAPTURE | Stage.ARRAYS,
    "With dynamic shapes": ~(Stage.TRACER | Stage.AOT | Stage.SHARING | Stage.CAPTURE | Stage.ARRAYS),
}


def heading(patch):
    return next(title for title, stages in HEADINGS.items() if patch.stages in stages)


def target(change):
    """The end of its path. For an operator, that is its name without the overload."""
    parts = change.path.split(".")
    end = parts[2:4] if "aten" in parts else parts[1:] if "optim" in parts else parts[-2:]
    note = {Override: " (in a subclass)", Shadow: " (in your globals)"}.get(type(change), "")
    return f"`{'.'.join(end).replace(',', ', ')}`{note}"


def text():
    lines = []
    for title, patches in itertools.groupby(TABLE, heading):
        lines += ["", f"### {title}", "", "| Patch | Targets | Why |", "|---|---|---|"]
        for patch in patches:
            lines.append(f"| {patch.name} | {', '.join(dict.fromkeys(map(target, patch.changes)))} | {patch.reason} |")
    return PAGE.read_text().partition(START)[0] + START + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
