import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

import spotweld

COMMAND = Path(__file__).parents[2] / "build" / "arm" / "bin" / "spotweld"
MOST_SET_ASIDE = 0.1  # Of the tests. No file can stand for about one random program in fifty.


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="the whole operator table, and 1,000 random programs")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    count = sum("set aside" in report.longreprtext for report in skipped)
    if count > MOST_SET_ASIDE * session.testscollected:
        reporter.write_line(f"{count} of {session.testscollected} programs were set aside, which is too many", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def on_arm(tmp_path):
    """Saves a function that returns a list, and runs the file on an emulated core, by default the oldest."""

    def run(f, args, given=None, core="cortex-a53", **options):
        program = spotweld.capture(f, args, fallback=False, cache=False, **options)
        program.save(tmp_path / "f.weld", targets=["neon"])
        names = program._traces[0].argument_names
        tensors = (x.clone(memory_format=torch.contiguous_format) for x in given or args)
        safetensors.torch.save_file(dict(zip(names, tensors, strict=True)), tmp_path / "inputs.safetensors")
        listed = emulated(
            "run",
            "f.weld",
            "inputs.safetensors",
            "-o",
            "results.safetensors",
            "--threads",
            "2",
            cwd=tmp_path,
            core=core,
        )
        results = safetensors.torch.load((tmp_path / "results.safetensors").read_bytes())
        return [results[line.rpartition(": ")[0]] for line in listed.splitlines()]

    return run


def emulated(*words, cwd, core="cortex-a53"):
    qemu = ["qemu-aarch64", "-cpu", core, "-L", "/usr/aarch64-linux-gnu"]
    environment = os.environ | {"SPOTWELD_TARGET": ""}
    done = subprocess.run([*qemu, COMMAND, *words], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    if done.returncode:
        raise ChildProcessError(done.stderr)
    return done.stdout
