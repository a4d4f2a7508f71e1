"""Muon (Jordan et al., 2024) for 3D convolutions. torch's own takes only matrices, and needs a second optimiser."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adamw import adamw

_FEWEST_CHANNELS = 4
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
"""Steep at zero, so that a few iterations bring every singular value that matters near to one."""
_DAMPING = 1e-6


class Muon(torch.optim.Optimizer):
    """Moves each inner convolution kernel along its orthogonalised momentum, and all other parameters by AdamW.

    A kernel's entries move by about `lr` a step, and AdamW's rate is `adamw_scale * lr`. Without `fused`, AdamW takes
    torch's plain form, and the CPU orthogonalises. With it, a group's `lr` may be a tensor on the device.
    """

    found_inf: torch.Tensor | None = None
    """As on torch's fused optimisers: if it is set and not 0, a step changes nothing, and the host need not know."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.8, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.05,
        adamw_scale: float = 2.0,
        fused: bool = True,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "adamw_scale": adamw_scale}
        for name, number in numbers.items():
            if not number >= 0:
                raise ValueError(f"{name} must be 0 or more, but is {number}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, but is {betas}")
        super().__init__(params, {**numbers, "betas": tuple(betas), "fused": fused})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                used = [parameter for parameter in group["params"] if parameter.grad is not None]
                by_shape = defaultdict(list)
                for kernel in filter(_is_inner_kernel, used):
                    by_shape[kernel.shape].append(kernel)
                for kernels in by_shape.values():
                    self._move_kernels(kernels, group)
                self._move_by_adamw([parameter for parameter in used if not _is_inner_kernel(parameter)], group)
        return loss

    def _move_kernels(self, kernels: list[Any], group: dict[str, Any]) -> None:
        """All of one shape at once, each as a matrix with a row for each output channel."""
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["exp_avg"] = torch.zeros_like(kernel)
        momenta = [self.state[kernel]["exp_avg"] for kernel in kernels]
        gradient, beta = _stacked([kernel.grad for kernel in kernels]), group["betas"][0]
        applies: Any = 1.0
        if self.found_inf is not None:
            # With no gradient, no weight in the mean and no rate, nothing changes.
            gradient, applies = gradient.nan_to_num_(0, 0, 0), (self.found_inf == 0).float()
            gradient.mul_(applies)
        momentum = _stacked(momenta).lerp_(gradient, (1 - beta) * applies)
        ahead = gradient.lerp_(momentum, beta)
        update = orthogonalised(ahead if self.defaults["fused"] else ahead.cpu()).to(ahead.device)
        rate = group["lr"] * applies
        weights = _stacked(kernels).mul_(1 - rate * group["weight_decay"])
        _unstack(weights.sub_(update.mul_(rate * max(update.shape[1:]) ** 0.5)), kernels)
        _unstack(momentum, momenta)

    def _move_by_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter), step=0)
            # A loaded state's step stays on the CPU, and the fused kernel wants it beside the parameter.
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            steps,
            foreach=False,
            fused=self.defaults["fused"],
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"] * group["adamw_scale"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )


def _is_inner_kernel(parameter: torch.Tensor) -> bool:
    """The layers that read the image or give the logits have few channels, or a kernel of one voxel."""
    return parameter.ndim == 5 and min(parameter.shape[:2]) >= _FEWEST_CHANNELS and parameter.shape[2:].numel() > 1


def _stacked(kernels: list[torch.Tensor]) -> torch.Tensor:
    """With the input channels last, as the kernels of the default network are stored."""
    return torch.stack([kernel.movedim(1, -1) for kernel in kernels]).flatten(2)


def _unstack(matrices: torch.Tensor, kernels: list[torch.Tensor]) -> None:
    stack = matrices.unflatten(2, kernels[0].movedim(1, -1).shape[1:]).movedim(-1, 2)
    torch._foreach_copy_(kernels, stack.unbind())


def orthogonalised(matrices: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A stack of matrices with their singular values brought near to one, by Newton-Schulz iteration.

    A kernel has many more columns than rows, so float32 iterates on the small product of the rows alone. That squares
    the condition number, so bfloat16, which is a GPU's default, goes back to the rows after each iteration.
    """
    dtype = dtype or _fastest_dtype(matrices.device)
    rows = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
    constant, linear, quadratic = _POLYNOMIAL
    if dtype == torch.bfloat16:
        for _ in range(_ITERATIONS):
            gram = rows @ rows.mT
            rows = rows.baddbmm(gram.baddbmm(gram, gram, beta=linear, alpha=quadratic), rows, beta=constant)
        return rows.to(matrices.dtype)
    identity = torch.eye(rows.shape[1], dtype=dtype, device=rows.device)
    gram, whitening = identity.baddbmm(rows, rows.mT, beta=_DAMPING), identity
    for left in reversed(range(_ITERATIONS)):
        factor = gram.baddbmm(gram, gram, beta=linear, alpha=quadratic).add_(identity, alpha=constant)
        whitening = factor @ whitening
        if left:
            gram = factor @ gram @ factor
    return (whitening @ rows).to(matrices.dtype)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """A GPU with no bfloat16 has no TF32 either, which could not bear the product of the rows."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32
