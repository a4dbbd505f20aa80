"""Runs the spotweld command in a process of its own."""

import subprocess
import sys
from pathlib import Path

import spotweld

PACKAGE = Path(spotweld.__file__).parent
# An import of either then fails.
_WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)\n"


def _run(words, status, typed):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, input=typed)
    assert done.returncode == status, done.stderr
    return done


def native(*words, status=0):
    done = _run([PACKAGE / "bin" / "spotweld", *words], status, "")
    return done.stderr if status else done.stdout


def without_torch(script, *words, status=0, typed=""):
    return _run([sys.executable, "-c", _WITHOUT_TORCH + script, *words], status, typed)


def generate(*words, **options):
    return without_torch("from spotweld.__main__ import main; main()", "generate", *words, **options)
