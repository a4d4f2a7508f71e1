import pytest
import torch
from jobs import assert_same_bits, component

import medtrain
from medtrain.nn.muon import orthogonalised


@pytest.mark.parametrize("shape", [(8, 216), (128, 3456), (64, 32)])
def test_singular_values_come_near_to_one_and_their_directions_stay(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    half = min(shape) // 2
    values = torch.cat([torch.logspace(-4, -6, half), torch.zeros(half)])
    matrix, nothing = orthogonalised(torch.stack([left * values @ right, torch.zeros(shape)]))
    result = left.T @ matrix @ right.T
    assert ((result.diagonal()[:half] - 1).abs() < 0.35).all()
    assert result.diagonal()[half:].abs().max() < 0.01
    assert result.fill_diagonal_(0).abs().max() < 0.02
    assert not nothing.any()


def test_a_gpus_iteration_in_bfloat16_agrees_with_a_cpus():
    matrices = torch.randn(2, 16, 216, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 16)[:, None]
    exact = orthogonalised(matrices)
    assert (orthogonalised(matrices, torch.bfloat16) - exact).norm() < 0.1 * exact.norm()


def test_kernels_of_one_shape_move_as_each_does_alone():
    torch.manual_seed(0)
    together = [torch.randn(8, 4, 3, 3, 3).requires_grad_() for _ in range(3)]
    alone = [kernel.detach().clone(memory_format=torch.channels_last_3d).requires_grad_() for kernel in together]
    optimizers = [medtrain.Muon(kernels) for kernels in (together, *([kernel] for kernel in alone))]
    for _ in range(2):
        for size, ours, theirs in zip((1e-4, 1, 100), together, alone, strict=True):
            ours.grad = theirs.grad = size * torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, check_stride=False)


def test_all_but_the_inner_kernels_move_as_by_adamw():
    shapes = [(8, 1, 3, 3, 3), (8,), (5, 8, 1, 1, 1), (8, 8, 3, 3, 3)]
    ours, theirs = ([torch.ones(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    settings = {"betas": (0.7, 0.9), "weight_decay": 0.1}
    for weights, kind, rate in ((ours, medtrain.Muon, 0.005), (theirs, torch.optim.AdamW, 0.01)):
        torch.manual_seed(0)
        optimizer = kind(weights, lr=rate, **settings)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
    torch.testing.assert_close(ours[:-1], theirs[:-1])
    assert not torch.allclose(ours[-1], theirs[-1], atol=1e-3)


def test_an_exact_run_resumes_on_other_ranks_to_the_same_bits(jobs):
    settings = ["optimizer=muon", "trainer.exact=true"]
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=jobs.folder / "struck", step=5)
    straight = jobs.train("straight", *settings)
    jobs.train("run", *settings, *fault, ranks=2).wait(143)
    assert_same_bits(jobs.train("run", *settings, ranks=3).wait().run, straight.wait().run)
