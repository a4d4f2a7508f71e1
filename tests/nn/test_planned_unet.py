"""The planned network and its loss."""

import pytest
import torch

from medtrain import DiceCrossEntropy, PlannedUNet
from medtrain.nn.losses import dice_cross_entropy


def network(stride=(2, 2, 2), kernel=(3, 3, 3), first=None, **options):
    torch.manual_seed(0)
    return PlannedUNet(2, 3, [8, 8, 8], [first or stride, stride, stride], [kernel] * 3, [1, 2, 3], **options)


@pytest.mark.parametrize("norm", ["batch", "instance", "none"])
@pytest.mark.parametrize("first", [(1, 1, 1), (2, 2, 1), (2, 2, 2)])
def test_every_weight_learns_and_only_training_has_extra_heads(norm, first):
    unet, image = network(first=first, norm=norm, extra_heads=1), torch.randn(2, 2, 16, 24, 16)
    main, coarse = unet(image)
    (main.square().sum() + coarse.square().sum()).backward()
    assert main.shape == unet.eval()(image).shape == (2, 3, 16, 24, 16)
    assert list(coarse.shape[2:]) == [edge // (2 * stride) for edge, stride in zip((16, 24, 16), first, strict=True)]
    assert all(weight.grad.any() for weight in unet.parameters())


@pytest.mark.parametrize("axis", range(3))
def test_a_2d_network_segments_each_slice_by_itself(axis):
    stride, kernel = ([1 if other == axis else edge for other in range(3)] for edge in (2, 3))
    unet = network(stride, kernel, slice_axis=axis).eval()
    image = torch.randn(2, 2, 5, 16, 24).movedim(2, 2 + axis)
    by_slice = torch.cat([unet(one) for one in image.split(1, 2 + axis)], 2 + axis)
    assert by_slice.shape[2:] == image.shape[2:]
    torch.testing.assert_close(unet(image), by_slice, atol=1e-5, rtol=0)


@pytest.mark.parametrize("batch", [False, True])
def test_the_lean_loss_for_many_classes_is_the_plain_one(batch, monkeypatch):
    torch.manual_seed(0)
    logits, target = torch.randn(2, 9, 4, 5, 6, requires_grad=True), torch.randint(6, (2, 1, 4, 5, 6)).float()
    results = []
    for many in (2, 100):
        monkeypatch.setattr(dice_cross_entropy, "_MANY_CLASSES", many)
        loss = DiceCrossEntropy(batch=batch, logarithmic=True)(logits, target)
        results.append((loss, *torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*results)


def test_logarithmic_dice_pulls_on_a_missed_label_and_passes_over_an_absent_one():
    target = torch.zeros(1, 1, 8, 8, 8)
    target[..., :2, :2, :2] = 1
    logits = torch.tensor([0.0, -5, -5]).view(1, 3, 1, 1, 1).repeat(1, 1, 8, 8, 8).requires_grad_()
    plain, logarithmic = (DiceCrossEntropy(cross_entropy_weight=0, logarithmic=each) for each in (False, True))
    pulls = [torch.autograd.grad(loss(logits, target), logits)[0][0, 1, 0, 0, 0] for loss in (plain, logarithmic)]
    assert pulls[1] < 10 * pulls[0] < 0
    perfect = 40 * (target == torch.arange(3).view(1, 3, 1, 1, 1)).float()
    assert logarithmic(perfect, target).item() == pytest.approx(0, abs=1e-5)
    assert logarithmic(logits, torch.zeros_like(target)).item() == 0
