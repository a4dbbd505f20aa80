"""Programs from `torch.export`, in Python and through `spotweld compile`."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import spotweld
from spotweld.__main__ import main


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, batch, shift, *, scale, mode):
        y = self.linear(batch["x"]) * scale
        self.total.add_(y.sum(0))
        return {"y": y + batch["extra"][1:] + shift, "total": self.total * (2 if mode == "twice" else 1)}


def arguments(n, shift=3):
    return ({"x": torch.randn(n, 4), "extra": torch.randn(n + 1, 2)}, shift), {"mode": "twice", "scale": torch.randn(2)}


def exported(model):
    n = Dim("n", min=1, max=16)
    shapes = {"batch": {"x": {0: n}, "extra": {0: n + 1}}, "shift": Dim.DYNAMIC, "scale": None, "mode": None}
    return export(model, *arguments(3), dynamic_shapes=shapes)


def reloaded(program):
    torch.export.save(program, stream := io.BytesIO())
    stream.seek(0)
    return torch.export.load(stream)


def without_example(program):
    program.example_inputs = None
    return reloaded(program)


def assert_runs_alike(program, model):
    for n, shift in ((3, 3), (2, 9), (16, 4)):
        args, kwargs = arguments(n, shift)
        assert_close(program(*args, **kwargs), model(*args, **kwargs))
    with pytest.raises(spotweld.GuardError):
        program(*arguments(17)[0], **kwargs)


@pytest.mark.parametrize("form", [lambda x: x, reloaded, without_example, lambda x: x.run_decompositions()])
def test_it_keeps_its_shapes_writes_and_convention(form, tmp_path):
    model, twin = Running(), Running()
    twin.load_state_dict(model.state_dict())
    program = spotweld.capture(form(exported(model)), fallback=False)
    program.save(tmp_path / "f.weld", targets=["avx2"])
    assert_runs_alike(program, twin)
    twin.total.zero_()
    assert_runs_alike(loaded := spotweld.load(tmp_path / "f.weld"), twin)
    assert_close(dict(loaded.state), {"total": twin.total})


@pytest.mark.parametrize("mark", [Dim("n"), Dim("n", min=1), Dim.AUTO])
def test_a_batch_of_one_runs_as_in_the_exported_program(mark, tmp_path):
    program, x = reloaded(export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=[{0: mark}])), torch.randn(1, 4)
    spotweld.capture(program).save(tmp_path / "f.weld", targets=["avx2"])
    assert_close(spotweld.load(tmp_path / "f.weld")(input=x), program.module()(x))


class Branching(nn.Module):
    def forward(self, x, y):
        return torch.cat([x, x]) + y if x.shape[0] % 3 else x


@pytest.mark.parametrize("form", [lambda x: x, reloaded, without_example])
def test_it_keeps_the_guards_of_the_export(form, tmp_path):
    program = form(export(Branching(), (torch.ones(4), torch.ones(8)), dynamic_shapes=[{0: Dim.AUTO}] * 2))
    spotweld.capture(program).save(tmp_path / "f.weld", targets=["avx2"])
    for run in (spotweld.capture(program), spotweld.load(tmp_path / "f.weld")):
        for n in (2, 5):
            x, y = torch.randn(n), torch.randn(2 * n)
            assert_close(run(x, y), Branching()(x, y))
        with pytest.raises(spotweld.GuardError):
            run(torch.ones(6), torch.ones(12))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Returns what it prints, or else its message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["spotweld", "compile", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert bool(stopped.value.code) == fails, stopped.value.code
        return stopped.value.code or capsys.readouterr().out

    return run


def test_the_command_compiles_a_file(command):
    model = Running()
    torch.export.save(exported(model), "my model.pt2")
    assert command("my model.pt2", "--target", "avx2").startswith("Wrote 'my model.weld'")
    assert_runs_alike(spotweld.load("my model.weld"), model)


def test_the_command_quantises(command):
    layer, x = nn.Linear(512, 512), torch.randn(3, 512)
    torch.export.save(export(layer, (x,)), "f.pt2")
    command("f.pt2", "--target", "avx2", "--quantize", "int8")
    assert Path("f.weld").stat().st_size < layer.weight.nbytes / 3
    assert (spotweld.load("f.weld")(x) - layer(x)).norm() < 0.02 * layer(x).norm()


def repacked(source, path, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        root = old.namelist()[0].split("/")[0]
        members = {name: old.read(name) for name in old.namelist()} | {f"{root}/{x}": changes[x] for x in changes}
        for name, data in members.items():
            new.writestr(name, data)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_the_command_names_what_is_wrong_and_unpickles_nothing(command):
    torch.export.save(export(nn.Linear(2, 2), (torch.ones(2),)), "good.pt2")
    whole = Path("good.pt2").read_bytes()
    Path("short.pt2").write_bytes(whole[:-100])
    Path("empty.pt2").touch()
    torch.save(nn.Linear(2, 2).state_dict(), "weights.pt2")
    torch.save(((Touch(),), {}), stream := io.BytesIO())
    repacked("good.pt2", "inputs.pt2", {"data/sample_inputs/model.pt": stream.getvalue()})
    repacked("good.pt2", "object.pt2", {"data/constants/opaque_obj_0": pickle.dumps(Touch())})
    repacked("good.pt2", "graph.pt2", {"models/model.json": b"{"})
    for words, message in [
        (["absent.pt2"], "No such file or directory: 'absent.pt2'"),
        (["short.pt2"], "'short.pt2': it is cut short"),
        (["empty.pt2"], "no .pt2 archive"),
        (["weights.pt2"], "a checkpoint from torch.save"),
        (["inputs.pt2"], "could run any code"),
        (["object.pt2"], "could run any code"),
        (["graph.pt2"], "PyTorch cannot read it"),
        (["good.pt2", "-o", "./good.pt2"], "the model's own file"),
        (["good.pt2", "-o", "absent/f.weld"], "No such file or directory: 'absent'"),
        (["good.pt2", "--target", "avx3"], "avx3"),
        (["good.pt2", "--import", "absent_module"], "absent_module"),
    ]:
        assert message in command(*words, fails=True)
    assert not [path for path in Path().iterdir() if path.suffix != ".pt2"]
    assert Path("good.pt2").read_bytes() == whole


def test_batch_norm_in_training_mode_updates_its_statistics(tmp_path):
    model, x = nn.BatchNorm1d(4), torch.randn(5, 4)
    spotweld.capture(reloaded(export(model, (x,), dynamic_shapes=[{0: Dim.DYNAMIC}]))).save(
        tmp_path / "f.weld", ["avx2"]
    )
    loaded = spotweld.load(tmp_path / "f.weld")
    assert_close(loaded(x[:3]), model(x[:3]))
    assert_close(dict(loaded.state), dict(model.named_buffers()))


def test_a_refusal_names_the_line_that_was_exported(command):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvals(x.diag_embed()).real

    torch.export.save(export(Spectrum(), (torch.ones(3),)), "f.pt2")
    assert f"test_exported.py:{Spectrum.forward.__code__.co_firstlineno + 1})" in command("f.pt2", fails=True)


def test_the_command_asks_for_the_module_of_an_unknown_class(command, tmp_path):
    (tmp_path / "own_results.py").write_text(
        "import dataclasses, torch\n"
        "@dataclasses.dataclass\n"
        "class Result:\n    y: torch.Tensor\n"
        "torch.export.register_dataclass(Result, serialized_type_name='own_results.Result')\n"
    )
    torch.export.save(export(nn.ReLU(), (torch.ones(2),)), "plain.pt2")
    graph = json.loads(zipfile.ZipFile("plain.pt2").read("plain/models/model.json"))
    signature = graph["graph_module"]["module_call_graph"][0]["signature"]
    protocol, leaf = json.loads(signature["out_spec"])
    result = {"type": "own_results.Result", "context": '[["y"], []]', "children_spec": [leaf]}
    signature["out_spec"] = json.dumps([protocol, result])
    repacked("plain.pt2", "f.pt2", {"models/model.json": json.dumps(graph)})
    assert "Add --import own_results" in command("f.pt2", fails=True)
    command("f.pt2", "--import", "own_results", "--target", "avx2")
    assert spotweld.load("f.weld")(torch.tensor([-1.0, 2.0])).y.tolist() == [0, 2]
