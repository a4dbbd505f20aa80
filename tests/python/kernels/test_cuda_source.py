"""What users of a CPU see of the CUDA back end. The rest is tested in tests/gpu."""

import subprocess
import sys

import pytest
import torch

import spotweld


def test_a_dump_shows_the_cuda_source_for_a_named_architecture(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_DUMP", str(tmp_path))
    monkeypatch.setenv("SPOTWELD_DUMP_TARGET", "sm_100")
    x = torch.randn(4, 100)
    torch.testing.assert_close(spotweld.capture(lambda x: x.softmax(1), (x,))(x), x.softmax(1))
    (source,) = (path.read_text() for path in tmp_path.glob("*/*.cu"))
    assert "__global__" in source and "expf(" in source
    assert "for 'sm_100'" in source or "Not compiled: NVRTC cannot be loaded" in source
    monkeypatch.setenv("SPOTWELD_DUMP_TARGET", "hopper")
    with pytest.raises(ValueError, match="'hopper' names no CUDA architecture"):
        spotweld.capture(torch.neg, (x,))


def test_the_extension_loads_no_library_of_nvidias():
    script = "import spotweld._core; print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "_core" in maps and not any(name in maps for name in ("libcuda", "libnvrtc", "libcublas", "libcudnn"))
