"""The spotweld command, the C library and its example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from shell import PACKAGE, command

import spotweld

EXAMPLE = Path(__file__).parents[3] / "examples" / "c"


def blend(x, mask, scale):
    y = torch.where(mask, x * scale, 0)
    return {"../y": y.t(), "total": y.sum()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, mask = torch.randn(3, 4), torch.randn(3, 4) > 0
    spotweld.capture(blend, (x, mask, 0.5)).save("f.weld")
    np.save("x.npy", np.asfortranarray(x.numpy()))
    np.save("mask.npy", mask.numpy())
    safetensors.torch.save_file({"x": x, "mask": mask}, "both.safetensors", metadata={"format": "pt"})
    return list(blend(x, mask, 2.5).values())


def test_inspect_run_and_bench(files):
    shown = command("inspect", "f.weld", "--plan")
    for part in ("format version 2", "x: float32[3, 4]", "scale: float64 number", "avx2: ", "avx512: ", "launch k0"):
        assert part in shown
    names = re.findall(
        r"^(.*): float32", command("run", "f.weld", "x.npy", "mask.npy", 2.5, "-o", "a.safetensors"), re.M
    )
    torch.testing.assert_close([safetensors.torch.load_file("a.safetensors")[name] for name in names], files)
    command("run", "f.weld", "scale=2.5", "both.safetensors", "-o", "folder", "--threads", 1)
    written = [torch.from_numpy(np.load(Path("folder", name.replace("/", "_") + ".npy"))) for name in names]
    torch.testing.assert_close(written, files)
    assert re.search(r"Later calls +median \d", command("bench", "f.weld", "--seconds", 0))


def test_each_mistake_is_named(files):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("cut.weld").write_bytes(Path("f.weld").read_bytes()[:-1])
    for words, message in [
        ("inspect cut.weld", "'cut.weld': it is truncated"),
        ("run absent.weld", "No such file"),
        ("run f.weld x.npy", "'mask' is missing"),
        ("run f.weld mask.npy mask.npy 1", "'x' has dtype bool"),
        ("run f.weld cut.npy mask.npy 1", "'cut.npy': the shape [3, 4] needs 48 bytes"),
        ("run f.weld both.safetensors half", "'half' is no value for the float64 input 'scale'"),
        ("run f.weld both.safetensors x=x.npy 1", "'x' is given twice"),
        ("run f.weld both.safetensors size=1", "no input 'size'"),
        ("run f.weld both.safetensors 1 2", "one input too many"),
        ("run f.weld both.safetensors 1 -o out.npy", "there are 2 outputs"),
    ]:
        assert message in command(*words.split(), status=1)
    command("weld", status=2)


def test_a_float_that_was_baked_in_is_guarded_outside_python_too(tmp_path):
    path = tmp_path / "f.weld"
    spotweld.capture(lambda end: (torch.arange(end), end * 2), (2.5,)).save(path)
    assert "end: float64 number, always 2.5" in command("inspect", path)
    assert "'end' is 3.5, but the program was captured for 2.5" in command("run", path, 3.5, status=1)
    command("run", path, "-o", tmp_path)
    assert np.load(tmp_path / "output[1].npy") == 5.0


def test_the_cache_is_shown_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not Spotweld's")
    spotweld.capture(torch.neg, (torch.ones(3),))
    assert str(tmp_path) in command("cache") and "1 entries" in command("cache", "show")
    subprocess.run([sys.executable, "-m", "spotweld", "cache", "clear"], check=True, cwd=PACKAGE.parent)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.txt"]


def test_the_runtime_is_small_and_stands_alone(tmp_path):
    library = PACKAGE / "lib" / "libspotweld_runtime.so"
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "-d", library], text=True))
    assert "libc" in needed and set(needed) <= {"ld", "libc", "libdl", "libgcc_s", "libm", "libpthread", "libstdc"}
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()
    assert set(exported) == set(re.findall(r"(spotweld_\w+)\(", (PACKAGE / "include/spotweld/runtime.h").read_text()))
    subprocess.run(["strip", "-o", tmp_path / "stripped", library], check=True)
    assert (tmp_path / "stripped").stat().st_size < 2_000_000


def test_the_c_example_builds_with_the_cmake_package_and_gives_eagers_embedding(tmp_path):
    table, linear = torch.nn.Embedding(50, 96), torch.nn.Linear(96, 384)

    def embed(input_ids, attention_mask):
        return (linear(table(input_ids)).tanh() * attention_mask.unsqueeze(-1)).sum(1)

    spotweld.capture(embed, tuple(torch.ones(2, 1, 32, dtype=torch.int64))).save(tmp_path / "model.weld")
    environment = {"CC": "clang-19", "CFLAGS": "-std=c99 -Wall -Wextra -Wpedantic -Werror"} | dict(os.environ)
    for words in (["-S", EXAMPLE, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={PACKAGE}"], ["--build", "."]):
        subprocess.run(["cmake", *words], check=True, cwd=tmp_path, env=environment)

    printed = subprocess.check_output(["./embed", "model.weld", "3", "49", "7"], cwd=tmp_path, text=True)
    ours = torch.tensor([[float(line) for line in printed.split()]])
    torch.testing.assert_close(ours, embed(torch.tensor([[3, 49, 7]]), torch.ones(1, 3)))
    failed = subprocess.run(["./embed", "model.weld", "50"], cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "out of" in failed.stderr
