"""Detection, resizing bytes, distinct values and sparse products."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical, native
from torch.export import Dim
from torch.testing import assert_close

import spotweld


@pytest.fixture
def ops():
    return pytest.importorskip("torchvision.ops")


@pytest.fixture
def saved(tmp_path):
    def save_and_load(f, *args, **options):
        spotweld.capture(f, args, fallback=False, **options).save(tmp_path / "f.weld", targets=["avx2"])
        return spotweld.load(tmp_path / "f.weld")

    return save_and_load


def boxes(count, side=20):
    corner = torch.rand(count, 2) * side
    return torch.cat([corner, corner + torch.rand(count, 2) * side / 2], 1)


def test_nms_keeps_what_eager_keeps(ops):
    def f(boxes, scores):
        return ops.nms(boxes, scores, 0.3)

    odd = boxes(200)
    odd[3, 2], odd[5], odd[7] = torch.nan, 0, odd[8]
    compiled = native(f, dynamic=True)
    for given in (odd, boxes(33)):
        assert_identical(f, given, torch.randint(20, (len(given),)).float(), compiled=compiled)


def test_a_detector_is_saved_with_its_nms(ops, saved):
    head = torch.nn.Linear(2 * 3 * 3, 1).requires_grad_(False)

    def detect(features, anchors, logits, threshold):
        scores, classes = logits.max(1)
        likely = (scores > threshold).nonzero()[:, 0]
        kept = likely[ops.batched_nms(anchors[likely], scores[likely], classes[likely], 0.4)][:50]
        return kept, head(ops.roi_align(features, F.pad(anchors[kept], (1, 0)), 3, 0.5, 2).flatten(1))

    args = torch.randn(1, 2, 12, 12), boxes(1200), torch.randn(1200, 3)
    loaded = saved(detect, *args, torch.tensor(1.0))
    for threshold in torch.tensor([-9.0, 2.0, 9.0]):  # Each of torchvision's two methods, and no box at all.
        assert_close(loaded(*args, threshold), detect(*args, threshold))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
@torch.enable_grad()
def test_roi_align_and_its_gradient(ops, ratio, aligned):
    regions = torch.cat([torch.randint(2, (40, 1)), boxes(40, 40) - 6], 1)
    regions[0, 3:] = regions[0, 1:3]

    def f(image):
        return ops.roi_align(image, regions, (2, 3), 0.5, ratio, aligned)

    def run(function):
        result = function(image)
        return result, torch.autograd.grad(result.square().sum(), image)

    image = torch.randn(2, 5, 14, 17, requires_grad=True)
    assert_close(run(native(f)), run(f), check_stride=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_resized_exactly(antialias):
    def f(image):
        sizes = {"bilinear": (11, 70), "bicubic": (50, 13)}
        return [F.interpolate(image, size, mode=mode, antialias=antialias) for mode, size in sizes.items()]

    image = torch.randint(256, (1, 3, 37, 41), dtype=torch.uint8)
    assert_identical(f, image if antialias else image.contiguous(memory_format=torch.channels_last))


def test_a_resize_to_the_same_size_takes_half_types():
    assert_identical(lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True), torch.randn(2, 1, 2, 2).half())


def test_a_saved_resize_takes_any_image(saved):
    def f(image):
        return F.interpolate(image, (8, 9), mode="bicubic", antialias=True)

    def image(*size):
        return torch.randint(256, (1, 3, *size), dtype=torch.uint8)

    loaded = saved(f, image(20, 30), dynamic_shapes=[{2: Dim("height", min=2), 3: Dim("width", min=2)}])
    for given in (image(8, 100), image(61, 9), image(3, 5)):
        assert torch.equal(loaded(given), f(given))


def test_distinct_values(saved):
    def f(x):
        options = {"return_inverse": True, "return_counts": True}
        return x.unique(**options), x.unique_consecutive(**options)

    loaded = saved(f, torch.ones(4), dynamic_shapes=[{0: Dim("n", min=2)}])
    special = torch.tensor([0.0, -0.0, torch.nan, 1, 1, torch.nan, -torch.inf])
    for x in (special, torch.randint(9, (100,)).float()):
        assert_identical(f, x, compiled=loaded)


def test_distinct_slices():
    def f(edges):
        return edges.unique(dim=-1, return_counts=True), edges.T.unique_consecutive(dim=0, return_inverse=True)

    assert_identical(f, torch.randint(3, (2, 40)))


def test_bincount_and_repeats():
    def f(x, weights):
        return x.bincount(), x.bincount(weights, minlength=12), weights.repeat_interleave(x)

    compiled = native(f)
    for highest in (5, 30):
        assert_identical(f, torch.randint(highest, (20,)), torch.randn(20), compiled=compiled)
    with pytest.raises(RuntimeError, match="negative"):
        compiled(torch.full((20,), -1), torch.randn(20))


def sparse():
    return torch.sparse_coo_tensor(torch.randint(5, (2, 14)), torch.randn(14), (5, 6), check_invariants=True)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_in_the_state_and_the_arguments(saved):
    held = {"coo": sparse(), "csr": sparse().to_sparse_csr()}

    def f(x, given):
        y = held["coo"] @ x + torch.sparse.mm(held["csr"], x)
        return torch.addmm(x, given.t(), y, alpha=2), y.T @ given, held["coo"].t() @ y[:, 0]

    x = torch.randn(6, 3)
    assert_close(saved(f, x, sparse())(x, given := sparse()), f(x, given), check_stride=True)
    program = spotweld.capture(f, (x, given), fallback=False)
    held["coo"] = sparse()
    held["csr"].values().mul_(2)
    assert_close(program(x, given), f(x, given))


@pytest.mark.filterwarnings("ignore:Sparse")
@torch.enable_grad()
def test_a_graph_convolution_trains_on_any_edges():
    def step(edges, weights, x):
        adjacency = torch.sparse_coo_tensor(edges, weights, (x.shape[0], x.shape[0])).coalesce()
        return torch.autograd.grad(torch.sparse.mm(adjacency, x).square().sum(), (weights, x))

    def graph(nodes, edges):
        floats = torch.randn(edges, requires_grad=True), torch.randn(nodes, 4, requires_grad=True)
        return torch.randint(nodes, (2, edges)), *floats

    edges = Dim("edges")
    marks = [{1: edges}, {0: edges}, None]
    program = spotweld.capture(step, graph(5, 12), dynamic_shapes=marks, fallback=False)
    args = graph(5, 30)
    assert_close(program(*args), step(*args))
