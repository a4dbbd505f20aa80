"""Checks that each folder of src includes only the layers that CMakeLists.txt links it to."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Libraries whose headers only one folder may see.
CONFINED = {"llvm": "src/cpu/llvm", "llvm-c": "src/cpu/llvm", "nanobind": "python/bindings"}


def visible_layers(cmake: str) -> dict[str, set[str]]:
    """For each layer, itself and all that it is built on. A layer is declared after those."""
    visible: dict[str, set[str]] = {}
    for declaration in re.findall(r"^spotweld_layer\(([\w ]+)\)", cmake, re.MULTILINE):
        layer, *below = declaration.split()
        visible[layer] = {layer}.union(*(visible[name] for name in below))
    return visible


def complaint(file: Path, header: str, visible: dict[str, set[str]]) -> str | None:
    """Why `file`, a path from the repository's root, may not include `header`."""
    folder = header.split("/")[0]
    if folder == "..":
        return "name headers by their path from src"
    home = "src/cpu/llvm" if header.startswith("cpu/llvm/") else CONFINED.get(folder)
    if home is not None and not file.is_relative_to(home):
        return f"only {home} may include it"
    layer = file.parts[1]
    if file.parts[0] == "src" and folder in visible and folder not in visible.get(layer, ()):
        return f"{layer} is not built on {folder}"
    return None


def violations(root: Path) -> Iterator[str]:
    visible = visible_layers((root / "CMakeLists.txt").read_text())
    for path in sorted([*root.glob("src/**/*"), *root.glob("python/**/*")]):
        if path.suffix not in (".h", ".cpp"):
            continue
        file = path.relative_to(root)
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            include = re.match(r'\s*#\s*include\s*[<"](.+?)[>"]', line)
            if include and (reason := complaint(file, include[1], visible)):
                yield f"{file}:{number}: includes {include[1]}, but {reason}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    sys.exit("\n".join(violations(root)) or 0)
