"""Muon (Jordan et al., 2024) for 3D convolutions. torch's own takes only matrices, and needs a second optimiser."""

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
    torch's plain form, and the CPU orthogonalises.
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
                for kernel in filter(_is_inner_kernel, used):
                    self._move_kernel(kernel, group)
                self._move_by_adamw([parameter for parameter in used if not _is_inner_kernel(parameter)], group)
        return loss

    def _move_kernel(self, kernel: Any, group: dict[str, Any]) -> None:
        state, beta = self.state[kernel], group["betas"][0]
        if not state:
            state["exp_avg"] = torch.zeros_like(kernel)
        before = [] if self.found_inf is None else [(each, each.clone()) for each in (kernel, state["exp_avg"])]
        state["exp_avg"].lerp_(kernel.grad, 1 - beta)
        ahead = kernel.grad.lerp(state["exp_avg"], beta).movedim(1, -1)
        matrix = ahead.flatten(1)
        update = orthogonalised(matrix if self.defaults["fused"] else matrix.cpu()).to(matrix.device)
        update = update.view(ahead.shape).movedim(-1, 1)
        kernel.mul_(1 - group["lr"] * group["weight_decay"])
        kernel.add_(update, alpha=-group["lr"] * max(matrix.shape) ** 0.5)
        if self.found_inf is not None:
            for tensor, old in before:
                torch.where(self.found_inf.bool(), old, tensor, out=tensor)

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


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """`matrix` with its singular values brought near to one, by Newton-Schulz iteration.

    A kernel has many more columns than rows, so the iteration runs on the small product of its rows.
    """
    # That product squares the condition number, which a GPU's TF32 could not bear.
    rows = matrix.double() if matrix.is_cuda else matrix
    rows = rows / rows.norm().clamp(min=1e-20)
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    gram, whitening = torch.addmm(identity, rows, rows.T, beta=_DAMPING), identity
    constant, linear, quadratic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic).add_(identity, alpha=constant)
        gram, whitening = factor @ gram @ factor, factor @ whitening
    return (whitening @ rows).to(matrix.dtype)
