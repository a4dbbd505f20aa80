import subprocess
import sys
from pathlib import Path

CHECKER = Path(__file__).parents[3] / "tools" / "check_layers.py"


def test_names_each_include_and_import_that_crosses_the_layers(tmp_path):
    files = {
        "CMakeLists.txt": "spotweld_layer(index)\nspotweld_layer(graph index)\nspotweld_layer(cpu graph)\n",
        "src/index/a.h": '#include <vector>\n#include "graph/b.h"\n',
        "src/cpu/c.cpp": '#include "index/a.h"\n#include <llvm/IR/Module.h>\n',
        "src/cpu/llvm/d.cpp": "#include <llvm/IR/Module.h>\n",
        "python/spotweld/__init__.py": "from spotweld._tools import testing\n",
        "python/spotweld/_loose.py": "",
        "python/spotweld/_generation/library.py": "import transformers\n",
        "python/spotweld/_generation/other.py": "from transformers import Cache\n",
        "python/spotweld/_graph/e.py": (
            "from spotweld import GuardError, _core\n"
            "from spotweld._base import errors\n"
            "if TYPE_CHECKING:\n    import spotweld._importer.values\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    run = subprocess.run([sys.executable, CHECKER, tmp_path], capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert run.stderr.splitlines() == [
        "src/cpu/c.cpp:2: includes llvm/IR/Module.h, but only src/cpu/llvm may include it",
        "src/index/a.h:2: includes graph/b.h, but index is not built on graph",
        "python/spotweld/_generation/other.py:1: imports transformers.Cache, but only "
        "python/spotweld/_generation/library.py may",
        "python/spotweld/_graph/e.py:1: imports spotweld.GuardError, which _graph is not built on",
        "python/spotweld/_graph/e.py:4: imports spotweld._importer.values, which _graph is not built on",
        "python/spotweld/_loose.py: is in none of the packages",
    ]
