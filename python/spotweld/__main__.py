"""Starts the spotweld command, which is a native program within the package."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    program = Path(__file__).with_name("bin") / "spotweld"
    try:
        os.execv(program, ["spotweld", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"spotweld: cannot start {program}: {error.strerror}")


if __name__ == "__main__":
    main()
