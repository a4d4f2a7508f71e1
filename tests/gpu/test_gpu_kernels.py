"""The layers that are tuned for a GPU. Their arithmetic is checked on the CPU too."""

from copy import deepcopy

import pytest
import torch

from medtrain.nn.kernels.gpu import use_gpu_kernels


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_the_fast_instance_norm_agrees_with_torchs_in_float64(device, affine, dtype, tolerance):
    if device == "cpu":
        tolerance = max(tolerance, 1e-3)  # Its float32 sums over 64³ values are off by 2e-4.
    torch.manual_seed(0)
    stock = torch.nn.InstanceNorm3d(16, affine=affine, device=device)
    for weight in stock.parameters():
        torch.nn.init.normal_(weight)
    use_gpu_kernels(fast := deepcopy(stock))
    features, gradient = (
        (torch.randn(2, 16, 64, 64, 64, device=device) * torch.rand(2, 16, 1, 1, 1, device=device) + 0.1).to(dtype)
        for _ in range(2)
    )
    results = []
    for layer, given in [
        (fast, features.contiguous(memory_format=torch.channels_last_3d)),
        (stock.double(), features.double()),
    ]:
        output = layer(given.requires_grad_())
        results.append([output, *torch.autograd.grad(output, [given, *layer.parameters()], gradient.to(given.dtype))])
    assert results[0][0].is_contiguous(memory_format=torch.channels_last_3d)
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_flat_convolution_of_slices_is_torchs_and_keeps_the_channels_last(device):
    stock = torch.nn.Conv3d(4, 8, (1, 3, 3), (1, 2, 2), (0, 1, 1), device=device, dtype=torch.float64)
    use_gpu_kernels(fast := deepcopy(stock).to(memory_format=torch.channels_last_3d))
    for depth in (1, 3):
        features = torch.randn(2, depth, 12, 10, 4, device=device, dtype=torch.float64).movedim(-1, 1)
        torch.testing.assert_close(fast(features), stock(features))
    assert fast(features[:, :, :1].contiguous(memory_format=torch.channels_last_3d)).stride() == (240, 1, 240, 40, 8)
