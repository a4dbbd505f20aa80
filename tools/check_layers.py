"""Checks that C++ folders include, and Python packages import, only the layers that they are built on."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Libraries whose headers only one folder may see.
CONFINED = {"llvm": "src/cpu/llvm", "llvm-c": "src/cpu/llvm", "nanobind": "python/bindings", "Eigen": "src/linalg"}
# Each may import itself and those before it.
PACKAGES = "_core _base _torch _graph _calling _runtime _importer _compile _capture _generation _tools".split()  # noqa: SIM905
# Packages that only one module may import.
GATEWAYS = {"transformers": "python/spotweld/_generation/library.py"}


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


def include_violations(root: Path) -> Iterator[str]:
    visible = visible_layers((root / "CMakeLists.txt").read_text())
    for path in sorted([*root.glob("src/**/*"), *root.glob("python/**/*")]):
        if path.suffix not in (".h", ".cpp"):
            continue
        file = path.relative_to(root)
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            include = re.match(r'\s*#\s*include\s*[<"](.+?)[>"]', line)
            if include and (reason := complaint(file, include[1], visible)):
                yield f"{file}:{number}: includes {include[1]}, but {reason}"


def imported_by(statement: ast.AST) -> list[str]:
    """Full names, such as `spotweld._base.errors.GuardError`. A relative import counts as one of the root package."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return ["spotweld" if statement.level else f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def import_violations(root: Path) -> Iterator[str]:
    """It also sees imports within functions and under TYPE_CHECKING."""
    for path in sorted(root.glob("python/spotweld/**/*.py")):
        file = path.relative_to(root)
        package = file.parts[2]
        if package in ("__init__.py", "__main__.py"):
            continue
        if package not in PACKAGES:
            yield f"{file}: is in none of the packages"
            continue
        visible = PACKAGES[: PACKAGES.index(package) + 1]
        for statement in ast.walk(ast.parse(path.read_text())):
            for name in imported_by(statement):
                top, layer, *_ = f"{name}.".split(".")
                assert isinstance(statement, ast.stmt)
                if top == "spotweld" and layer not in visible:
                    yield f"{file}:{statement.lineno}: imports {name}, which {package} is not built on"
                if top in GATEWAYS and file != Path(GATEWAYS[top]):
                    yield f"{file}:{statement.lineno}: imports {name}, but only {GATEWAYS[top]} may"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    sys.exit("\n".join([*include_violations(root), *import_violations(root)]) or 0)
