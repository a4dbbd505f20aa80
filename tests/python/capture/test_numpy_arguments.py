"""A NumPy array among the arguments is an input of the program."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import spotweld

MEAN = np.array([0.4, 0.5, 0.6], np.float32)
WEIGHT = torch.randn(3, 2)


def predict(batch):
    image = np.asarray(batch["image"])
    assert isinstance(image, np.ndarray)
    assert image.dtype == np.uint8
    x = np.clip(image.astype(np.float32) / 255 - MEAN, -0.3, None).reshape(-1, 3)
    y = torch.from_numpy(x) @ WEIGHT + torch.as_tensor(batch["shift"])
    return y.numpy(), np.sqrt(x + 1).max(), y


def batch(height):
    image = np.random.default_rng(height).integers(256, size=(height, 4, 3), dtype=np.uint8)
    return {"image": image, "shift": np.ones(2, np.float32)}


def test_arrays_go_in_and_come_out(tmp_path):
    marks = [{"image": {0: Dim("height", min=2)}}]
    program = spotweld.capture(predict, (batch(5),), dynamic_shapes=marks, fallback=False)
    program.save(tmp_path / "f.weld", targets=["avx2"])
    flipped = batch(7) | {"image": batch(7)["image"][:, :, ::-1]}
    for given in (batch(3), flipped):
        got, want = program(given), predict(given)
        assert [*map(type, got)] == [*map(type, want)]
        torch.testing.assert_close(got, want)
    np.testing.assert_allclose(spotweld.load(tmp_path / "f.weld")(batch(3))[0], predict(batch(3))[0], atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [(np.ones(3, np.float32), "has dtype"), (np.ones(3, np.uint16), "has dtype"), (torch.ones(3), "type ndarray")],
)
def test_another_argument_is_refused(given, message):
    with pytest.raises(spotweld.GuardError, match=message):
        spotweld.capture(lambda x: x + 1, (np.ones(3),))(given)


def add_in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (add_in_place, "writes to the NumPy array 'x'"),
        (lambda x: x + 1 if x[0] > 0 else x, "needs the value"),
        (lambda x: np.unwrap(x), "NumPy's unwrap"),
        (lambda x: x.astype(np.uint8).sum(), "another dtype"),
        (lambda x: np.add(np.ones(3), x, out=np.ones(3)), "NumPy's add"),
    ],
)
def test_what_cannot_be_traced_is_refused(f, message):
    with pytest.raises(spotweld.CaptureError, match=message):
        spotweld.capture(f, (np.ones(3),))
