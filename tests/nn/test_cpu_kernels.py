"""The faster CPU layers against torch's own in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from medtrain.nn.kernels.cpu import use_cpu_kernels
from medtrain.nn.precision import convolve_small_maps_safely


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    "layer",
    [nn.InstanceNorm3d(5), nn.InstanceNorm3d(5, affine=True, eps=0.1), nn.PReLU()],
    ids=["plain", "affine", "prelu"],
)
def test_values_and_gradients(layer, dtype, tolerance):
    torch.manual_seed(0)
    for weight in layer.parameters():
        weight.data.uniform_(-2, 2)
    reference, layer = deepcopy(layer).double(), deepcopy(layer)
    use_cpu_kernels(layer)
    trend = torch.linspace(-3, 6, 23) * torch.rand(2, 5, 1, 1, 1)
    features = (torch.randn(2, 5, 31, 30, 23) + trend).to(dtype, memory_format=torch.channels_last_3d).requires_grad_()
    upstream, exact = (torch.randn(features.shape) + features.detach()).to(dtype), features.double()

    output, expected = layer(features), reference(exact)
    assert type(output.grad_fn).__name__ in ("_InstanceNormBackward", "_PReLUBackward")
    assert output.is_contiguous(memory_format=torch.channels_last_3d)
    ours = [output, *torch.autograd.grad(output, [features, *layer.parameters()], upstream)]
    theirs = [expected, *torch.autograd.grad(expected, [exact, *reference.parameters()], upstream.double())]
    for actual, wanted in zip(ours, theirs, strict=True):
        assert (actual - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(("stride", "kernel", "padding"), [(1, 3, 1), (2, 3, 1), ((1, 2, 1), (3, 3, 1), (1, 1, 0))])
def test_a_single_sample_is_convolved_in_halves(stride, kernel, padding):
    torch.manual_seed(0)
    reference = nn.Conv3d(4, 6, kernel, stride, padding).double()
    layer = deepcopy(reference).float()
    use_cpu_kernels(layer)
    features = torch.randn(1, 4, 20, 18, 17).contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    exact = features.double()
    output, expected = layer(features), reference(exact)
    assert not isinstance(output.grad_fn, type(expected.grad_fn))
    assert output.is_contiguous(memory_format=torch.channels_last_3d)
    ours = [output, *torch.autograd.grad(output.relu_().square().sum(), [features, *layer.parameters()])]
    theirs = [expected, *torch.autograd.grad(expected.relu_().square().sum(), [exact, *reference.parameters()])]
    for actual, wanted in zip(ours, theirs, strict=True):
        assert (actual - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize(
    ("kind", "kernel", "stride", "shape"),
    [
        (nn.Conv3d, 3, 1, (2, 6, 6)),
        (nn.Conv3d, 3, 2, (8, 1, 1)),
        (nn.Conv3d, 4, 2, (8, 2, 6)),
        (nn.Conv3d, 7, 2, (7, 8, 8)),
        (nn.ConvTranspose3d, 3, 1, (2, 6, 6)),
        (nn.Conv3d, 3, 1, (3, 3, 4)),
    ],
)
def test_bfloat16_gives_the_right_gradient_on_small_maps(kind, kernel, stride, shape):
    torch.manual_seed(0)
    reference = kind(16, 32, kernel, stride, padding=(kernel - 1) // 2)
    layer, features = deepcopy(reference), torch.randn(2, 16, *shape).bfloat16()
    convolve_small_maps_safely(layer, half_precision=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(features)
    output.float().square().sum().backward()
    reference.double()(features.double()).square().sum().backward()
    assert output.dtype == (torch.bfloat16 if shape == (3, 3, 4) else torch.float32)
    assert (layer.weight.grad - reference.weight.grad).norm() < 0.02 * reference.weight.grad.norm()


@pytest.mark.parametrize("depth", [5, 6, 7])
def test_float32_gives_the_right_gradient_of_a_deep_kernel_with_a_stride_on_few_slices(depth):
    torch.manual_seed(0)
    layer, features = nn.Conv3d(16, 16, 7, 2, padding=3), torch.randn(2, 16, depth, 8, 8)
    reference = deepcopy(layer).double()
    convolve_small_maps_safely(layer, half_precision=False)
    layer(features).square().sum().backward()
    reference(features.double()).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, reference.weight.grad.float(), rtol=1e-4, atol=1e-4)
