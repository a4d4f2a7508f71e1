"""The faster CPU layers against torch's own in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from medtrain.engine.cpu_kernels import use_cpu_kernels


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
