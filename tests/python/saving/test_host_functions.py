"""A saved file calls the functions that its host registers, for custom operators that have no decomposition."""

import os
import subprocess

import numpy as np
import pytest
import torch
from shell import PACKAGE, command
from torch import Tensor
from torch.export import Dim
from torch.testing import assert_close

import spotweld

pytestmark = pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")


@torch.library.custom_op("hosted::mix", mutates_args=())
def mix(parts: list[Tensor], bias: Tensor | None, scale: float, how: str) -> tuple[Tensor, Tensor]:
    total = sum(parts) * scale
    return total, getattr(total, how)()


mix.register_fake(lambda parts, *_: (torch.empty_like(parts[0]), parts[0].new_empty(())))


@torch.library.custom_op("hosted::shift", mutates_args=())
def shift(x: Tensor, amount: int) -> Tensor:
    return x + amount


shift.register_fake(lambda x, _: torch.empty_like(x))


@pytest.fixture(autouse=True)
def no_functions(monkeypatch):
    monkeypatch.setattr("spotweld._runtime.functions._registered", {})


def test_in_python(reloaded):
    def f(x, scale):
        total, largest = mix([x.sin(), x], None, scale, "max")
        return total - largest

    loaded = reloaded(f, torch.ones(3, 4), 2.0, dynamic_shapes=[{0: Dim("n", min=2)}, None])
    x = torch.randn(5, 4)
    assert loaded.functions == ("hosted::mix",)
    with pytest.raises(spotweld.GuardError, match="'hosted::mix', which is not registered"):
        loaded(x, 2.0)

    @spotweld.register_function("hosted::mix")
    def _(parts, bias, scale, how):
        assert bias is None
        total = sum(parts) * scale
        return total, getattr(total, how)()

    assert_close(loaded(x, 2.0), f(x, 2.0))
    np.testing.assert_allclose(loaded(x.numpy(), 2.0), f(x, 2.0), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, n: x[1:], RuntimeError, r"gave float32\[2\], but the operator's fake kernel gave float32\[3\]"),
        (lambda x, n: x.double(), RuntimeError, "gave float64"),
        (lambda x, n: (x, x), RuntimeError, "gave 2 results"),
        (lambda x, n: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_function_that_fails_is_named(reloaded, function, error, message):
    loaded = reloaded(lambda x: shift(x, 1), torch.ones(3))
    spotweld.register_function("hosted::shift", function)
    with pytest.raises(error, match=message):
        loaded(torch.ones(3))


HOST = """
#include <stdio.h>
#include <spotweld/runtime.h>

static int shift(void* calls, const SpotweldArgument* in, size_t count, const DLTensor* out, size_t results) {
  for (int k = 0; k < out->shape[0]; ++k)
    ((float*)out->data)[k] = ((float*)in[0].values->data)[k] + *(int64_t*)in[1].values->data;
  return count != 2 || results != 1 || ++*(int*)calls > 1;
}

int main(int argc, char** argv) {
  SpotweldProgram* program;
  DLManagedTensor* result;
  float x[] = {1, 2, 3};
  int64_t length = 3;
  int calls = 0;
  DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length, NULL, 0};
  if (spotweld_load(argv[1], &program) || spotweld_function_count(program) != 1) return 1;
  if (spotweld_run(program, &input, 1, &result, 1) != SPOTWELD_BAD_ARGUMENT) return 2;
  spotweld_register_function(program, spotweld_function_name(program, 0), shift, &calls);
  if (spotweld_run(program, &input, 1, &result, 1)) return 3;
  printf("%g\\n", ((float*)result->dl_tensor.data)[2]);
  if (spotweld_run(program, &input, 1, &result, 1) != SPOTWELD_FAULT) return 4;
  puts(spotweld_last_error());
}
"""


def test_in_c(tmp_path):
    path, library = tmp_path / "f.weld", PACKAGE / "lib"
    spotweld.capture(lambda x: shift(x * 2, 10) * 3, (torch.ones(3),)).save(path, targets=["avx2"])
    assert "must register\n  hosted::shift" in command("inspect", path)
    words = [f"-I{PACKAGE / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lspotweld_runtime"]
    compiler = os.environ.get("CC", "clang-19")
    subprocess.run([compiler, "-xc", "-", "-o", tmp_path / "host", *words], input=HOST, text=True, check=True)
    printed = subprocess.check_output([tmp_path / "host", path], text=True)
    assert printed == "48\nthe function 'hosted::shift' failed with 1\n"
