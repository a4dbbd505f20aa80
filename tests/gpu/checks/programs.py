"""Complex numbers, FFTs, linear algebra, flex_attention and detection agree with eager, or fall back by name."""

import unittest

import torch
import torch.nn.functional as F
from torch import linalg, randint, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import spotweld
from checks.comparing import Checks, agrees, captured, raises
from spotweld._compile.verification import first_call

CHECKS = Checks()


@CHECKS
def complex_arithmetic_and_transforms():
    def f(pairs, signal):
        z = torch.view_as_complex(pairs)
        spectrum = torch.fft.rfft(signal)
        return torch.view_as_real(torch.fft.ifft(z * z.exp())), spectrum.abs(), torch.fft.irfft(spectrum * 1j)

    agrees(f, (randn(2, 37, 2), randn(3, 24)))


@CHECKS
def small_factorizations():
    def f(a, b):
        return linalg.solve(a, b), linalg.cholesky(a), linalg.det(a), linalg.qr(b)

    a = randn(5, 3, 3)
    agrees(f, (a @ a.mT + torch.eye(3), randn(5, 3, 2)), units=32)


@CHECKS
def large_factorizations_fall_back_by_name():
    for f, name in ((linalg.inv, "linalg_inv_ex"), (linalg.svdvals, "_linalg_svd")):
        with raises(spotweld.UnsupportedError, name):
            captured(f, torch.eye(9).cuda())


@CHECKS
def flex_attention_with_a_bias():
    def f(q, k, v, slopes):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 20, 20, device=q.device)
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - slopes[h] * (i - j), mask)

    agrees(f, (*randn(3, 1, 2, 20, 16).clone().unbind(), torch.rand(2)))


@CHECKS
def distinct_values():
    agrees(lambda x: (x.unique(return_counts=True), x.bincount()), (randint(9, (50,)),))


@CHECKS
def detection():
    try:
        from torchvision import ops
    except ImportError:
        raise unittest.SkipTest("it needs torchvision") from None

    def f(image, boxes, scores):
        return ops.nms(boxes, scores, 0.3), ops.roi_align(image, F.pad(boxes, (1, 0)), 2, sampling_ratio=2)

    with first_call.skipped():  # The simulation cannot run torchvision's own kernels.
        agrees(f, (randn(1, 3, 9, 9), (torch.rand(20, 4) * 8).sort().values, randn(20)))
