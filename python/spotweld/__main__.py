"""The spotweld command. It is a native program within the package, but for what needs Python or the compiler."""

import codecs
import os
import platform
import signal
import sys
import warnings
from pathlib import Path
from typing import NoReturn

import spotweld
from spotweld import _core
from spotweld._base.options import Settings, read_environment
from spotweld._tools import compile_command, generate_command


def _replay(path: str) -> None:
    environment = read_environment()
    with open(path, "rb") as file:
        text = file.read(_core.MAX_REPRODUCER_BYTES + 1)
    try:
        count = _core.replay(
            text.removeprefix(codecs.BOM_UTF8), Settings(environment.dump_folder, environment.dump_target)
        )
    except ValueError as error:
        raise ValueError(f"cannot replay {path!r}: {error}") from None
    print(f"It compiles without a failure, to {count} kernel{'s' * (count != 1)}.")


def _describe_torch() -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torch

            from spotweld._torch.api.compatibility import RANGE, is_tested
    except Exception as error:
        return f"not usable, so only saved programs run ({type(error).__name__}: {error})"
    notes = [torch.__version__, f"{torch.get_num_threads()} threads"]
    notes += [] if is_tested(torch.__version__) else [f"NOT among the tested {RANGE}"]
    notes += [] if "spotweld" in torch.compiler.list_backends() else ["CANNOT find the back end; install the package"]
    gpus = (
        [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    return ", ".join([*notes, *(gpus or ["no GPU"])])


def _doctor() -> None:
    """The native program adds the rest."""
    try:
        target = _core.describe_target(read_environment().isa)
    except (ValueError, RuntimeError) as error:
        target = f"NONE: {error}"
    settings = [f"{name}={value!r}" for name, value in os.environ.items() if name.startswith(("SPOTWELD_", "OMP_"))]
    facts = {
        "Spotweld": f"{spotweld.__version__}, in {str(Path(__file__).parent)!r}",
        "Python": f"{platform.python_version()}, on {platform.platform()}",
        "PyTorch": _describe_torch(),
        "Compiler": f"{_core.CODE_GENERATOR}, for {target}",
        "Settings": ", ".join(sorted(settings)) or "none",
    }
    print("\n".join(f"{name:12}{fact}" for name, fact in facts.items()), flush=True)


def main() -> NoReturn:
    program = Path(__file__).with_name("bin") / "spotweld"
    try:
        match sys.argv[1:]:
            case ["replay", path] if not path.startswith("-"):
                _replay(path)
                sys.exit()
            case ["compile", *words]:
                compile_command.run(words)
                sys.exit()
            case ["generate", *words] if not any(word.partition("=")[0] == "--tokens" for word in words):
                generate_command.run(words)
                sys.exit()
            case ["doctor"]:
                _doctor()
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (AssertionError, ImportError, IndexError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"spotweld: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    try:
        os.execv(program, ["spotweld", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"spotweld: cannot start {program}: {error.strerror}")


if __name__ == "__main__":
    main()
