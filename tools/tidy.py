"""Runs clang-tidy on C++ files, several at a time.

Most of clang-tidy's time goes to the standard library's headers, so the files of a folder are included in one
translation unit. If a batch has any complaint, its files are checked one by one, and only that counts.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MAX_BATCH = 12  # Files. Larger batches gain little, and cost more when one has to be taken apart.
_PRIVATE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
_DEFINED = re.compile(
    r"^(?:(?:struct|class|enum class|enum) (\w+)|(?!TEST|//|#)\w[^(={\n]*?(\w+) ?[(={])", re.MULTILINE
)
_COMMAND = ["clang-tidy-19", "--quiet", "--extra-arg=-fno-caret-diagnostics"]


def private_names(file: Path) -> set[str]:
    """Roughly, what its unnamed namespaces define. Files that share such a name cannot share a batch."""
    return {a or b for body in _PRIVATE.findall(file.read_text()) for a, b in _DEFINED.findall(body)}


def batches(files: list[Path], flags: dict[Path, str]) -> list[list[Path]]:
    found: list[tuple[list[Path], set[str]]] = []
    for file in sorted(files):
        names = private_names(file)
        for batch, taken in found:
            alike = file in flags and (batch[0].parent, flags.get(batch[0])) == (file.parent, flags[file])
            if alike and len(batch) < MAX_BATCH and not names & taken:
                batch.append(file)
                taken |= names
                break
        else:
            found.append(([file], names))
    return sorted((batch for batch, _ in found), key=len, reverse=True)


def main(build: Path, files: list[Path]) -> int:
    commands = json.loads((build / "compile_commands.json").read_text())
    flags = {Path(entry["file"]): entry["command"].partition(" -o ")[0].partition(" ")[2] for entry in commands}

    def suspects(number: int, batch: list[Path]) -> list[Path]:
        if len(batch) == 1:
            return batch
        unit = build / f"batch{number}.cpp"
        unit.write_text("".join(f'#include "{file}"\n' for file in batch))
        command = [*_COMMAND, "--config-file=.clang-tidy", str(unit), "--", *shlex.split(flags[batch[0]])]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(f"Checking {len(batch)} files singly: {result.stdout.partition(chr(10))[0]}", flush=True)
        return batch if result.returncode else []

    def fails(file: Path) -> bool:
        return subprocess.run([*_COMMAND, "-p", str(build), str(file)], check=False).returncode != 0

    groups = batches(files, flags)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        left = [file for batch in pool.map(suspects, range(len(groups)), groups) for file in batch]
        return any(list(pool.map(fails, left)))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), [Path(name).resolve() for name in sys.argv[2:]]))
