"""A sum of per-sample gradients whose bits do not depend on which rank held which sample."""

from collections.abc import Sequence

import torch

from medtrain.distributed.world import World

_UNUSED = -1.0


def set_mean_gradient(
    parameters: Sequence[torch.Tensor], samples: Sequence[Sequence[torch.Tensor | None]], batch_size: int, world: World
) -> None:
    """Set each parameter's gradient to the mean over all ranks' `samples`.

    Floating-point addition depends on its order and integer addition does not, so the gradients are added in 64-bit
    fixed point. Each tensor's scale comes from its largest entry in the whole batch, which leaves more than fifty bits
    for the batch sizes in use, against float32's 24.
    """
    by_parameter = [[sample[index] for sample in samples] for index in range(len(parameters))]
    used = [[gradient for gradient in gradients if gradient is not None] for gradients in by_parameter]
    largest = world.max_(torch.stack([_largest(gradients, world.device) for gradients in used]))
    headroom = 61 - batch_size.bit_length()
    scales = [2.0 ** (headroom - exponent) for exponent in torch.frexp(largest).exponent.tolist()]

    flat = torch.zeros(sum(parameter.numel() for parameter in parameters), dtype=torch.int64, device=world.device)
    sums = flat.split([parameter.numel() for parameter in parameters])
    for gradients, scale, fixed_point in zip(used, scales, sums, strict=True):
        for gradient in gradients:
            fixed_point += (gradient.double() * scale).round_().long().flatten()
    world.sum_(flat)

    for parameter, peak, scale, fixed_point in zip(parameters, largest.tolist(), scales, sums, strict=True):
        if peak == _UNUSED:
            parameter.grad = None
        elif peak == float("inf"):
            parameter.grad = torch.full_like(parameter, peak)
        else:
            mean = fixed_point.double().view(parameter.shape) / (scale * batch_size)
            parameter.grad = torch.empty_like(parameter).copy_(mean)


def _largest(gradients: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    peaks = [gradient.abs().max().double() for gradient in gradients if gradient.numel()]
    if not peaks:
        return torch.tensor(_UNUSED, dtype=torch.float64, device=device)
    # A backend's maximum may drop a NaN, but never an infinity.
    return torch.stack(peaks).max().nan_to_num(nan=float("inf"), posinf=float("inf"))
