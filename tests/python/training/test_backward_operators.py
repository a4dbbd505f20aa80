"""Each backward operator that has a rule, against eager. One program holds a whole family, which keeps this quick."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import spotweld


def convolutions(x, w, b):
    return [
        F.conv2d(x, w, b, 1, 1),
        F.conv2d(x, w, None, 2, 1),
        F.conv2d(x, w[:, :, :1, :1], None, 2),
        F.conv2d(x, w[:, :2, :2], None, (3, 1), (0, 2), (2, 1), 2),
        F.conv2d(x, w[:4, :1], None, 2, 1, 1, 4),
        F.conv2d(x, w[:, :, :2, :2], None, (4, 3)),
        F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 3, 2),
        F.conv_transpose2d(x, w[:4], None, 2, 1, 1, 2),
        F.conv3d(x[:, :, None], w[:, :, None], None, (1, 2, 1)),
    ]


def pools(x, w, b):
    volume = x[None]
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool3d(volume, 2, 1),
        F.adaptive_max_pool2d(x, (2, 3)),
        F.adaptive_max_pool3d(volume, 2),
        torch.ops.aten.fractional_max_pool2d(x, (2, 2), (3, 3), w[:2, :, 0, :2].detach().sigmoid())[0],
        torch.ops.aten.fractional_max_pool3d(volume, (2, 2, 2), (2, 3, 3), w[:1, :2, 0].detach().sigmoid())[0],
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool3d(volume, 2),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_avg_pool3d(volume, 3),
    ]


def resizes(x, w, b):
    linear = {3: "linear", 4: "bilinear", 5: "trilinear"}
    found = [F.interpolate(x, 5, mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
    found += [
        F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        torch.ops.aten._upsample_lanczos2d_aa(x, (5, 4), False),
    ]
    for image in (x[0], x, x[None]):
        found += [F.interpolate(image, 5, mode=mode) for mode in ("nearest", "nearest-exact", linear[image.dim()])]
    return found


def pads_and_grids(x, w, b):
    found = [F.pad(y, (2, 1) * (y.dim() - 2), mode) for y in (x[0], x, x[None]) for mode in ("reflect", "replicate")]
    found += [F.grid_sample(x, w[:2, :, :, :2], "bilinear", mode, False) for mode in ("zeros", "border", "reflection")]
    return [*found, F.grid_sample(x[None], w[None, :2], "bilinear", "zeros", True)]


def attention_and_the_rest(x, w, b):
    keys, mask = x[:, :2, 1:].cos(), torch.ones(7, 6).tril(-1).bool()
    return [
        F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True),
        F.scaled_dot_product_attention(x, keys, keys * 2, mask, scale=0.3, enable_gqa=True),
        torch._weight_norm(w, b.view(-1, 1, 1, 1), 0),
        F.hardshrink(x),
        F.layer_norm(x, [8], None, b),
    ]


@pytest.mark.parametrize("family", [convolutions, pools, resizes, pads_and_grids, attention_and_the_rest])
@torch.enable_grad()
def test_gradients_agree_with_eager(family):
    def gradients(*args):
        found = []
        for result in family(*args):
            seed = torch.arange(result.numel()).view(result.shape).sin()
            found.append(torch.autograd.grad(result, args, seed, retain_graph=True, allow_unused=True))
        return found

    args = tuple(x.requires_grad_() for x in (randn(2, 4, 7, 8), randn(8, 4, 3, 3), randn(8)))
    program = spotweld.capture(gradients, args, fallback=False)
    torch.testing.assert_close(program(*args), gradients(*args), rtol=1e-4, atol=1e-4)
