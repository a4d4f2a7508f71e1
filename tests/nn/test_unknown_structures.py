import csv

import pytest
import torch
from monai.losses import DiceFocalLoss
from nifti_files import make_folders, mask, save

from medtrain.errors import UserError
from medtrain.nn.losses.criterion import Criterion
from medtrain.nn.losses.dice_cross_entropy import DiceCrossEntropy
from medtrain.nn.losses.targets import IGNORED
from medtrain.nn.losses.unknown import MarginalLoss

UNKNOWN = torch.tensor([[False, False, True], [False, False, False]])[..., None, None, None]


def logits():
    return torch.randn(2, 3, 4, 4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.mark.parametrize(
    "loss",
    [
        DiceCrossEntropy(batch=True, logarithmic=True),
        torch.nn.CrossEntropyLoss(),
        DiceFocalLoss(to_onehot_y=True, softmax=True, include_background=False),
    ],
)
def test_under_softmax_an_unknown_class_is_as_good_as_background_in_its_sample_only(loss):
    target = (torch.arange(128).view(2, 1, 4, 4, 4) % 3 == 0).long()
    target[0, 0, 0], target[1, 0, 1] = IGNORED, 2
    criterion = Criterion(loss, "softmax", True, False)
    marginal, plain = MarginalLoss(criterion, UNKNOWN, "softmax"), logits()
    first, second = plain.detach().clone(), plain.detach().clone()
    first[0], second[1] = first[0].flip(0), second[1].flip(0)
    assert marginal(first, target).item() == pytest.approx(marginal(plain, target).item(), abs=1e-6)
    assert (
        abs(marginal(second, target) - marginal(plain, target))
        > 1e-3
        < abs(criterion(first, target) - criterion(plain, target))
    )
    marginal(plain, target).backward()
    assert plain.grad.isfinite().all() and plain.grad[0, 2].abs().sum() > 0


def test_under_sigmoid_an_unknown_region_has_no_gradient():
    target, plain = (logits().detach().flip(2) > 0).float(), logits()
    MarginalLoss(Criterion(DiceCrossEntropy("sigmoid"), "sigmoid", False, False), UNKNOWN, "sigmoid")(
        plain, target
    ).backward()
    assert (plain.grad.abs().sum((2, 3, 4)) == 0).tolist() == UNKNOWN.flatten(1).tolist()


class OwnLoss:
    def __call__(self, network, loss, image, target):
        return network(image).square().mean()


def test_a_run_neither_learns_nor_scores_what_is_unknown(tmp_path, train):
    root = make_folders(tmp_path / "d", "abcd")
    for name in "bd":
        save(root / f"labelsTr/{name}.nii.gz", mask((1,)))
    (tmp_path / "split.json").write_text('[{"train": ["a", "b"], "val": ["c", "d"]}]')
    data = [f"data.root={root}", f"data.split={tmp_path / 'split.json'}", "trainer.max_steps=2"]
    unknown, background = train(*data, "data.undrawn=unknown"), train(*data, name="background")
    rows = {
        (row["case"], row["label"]): row for row in csv.DictReader((unknown / "cases.csv").open(encoding="utf-8-sig"))
    }
    assert [key for key, row in rows.items() if row["outcome"] == "unknown" and not row["dice"]] == [("d", "label_2")]
    ours, theirs = (torch.load(run / "model.pt") for run in (unknown, background))
    assert any(not torch.equal(ours[key], theirs[key]) for key in ours)
    with pytest.raises(UserError, match=r"does not call the loss.*data\.undrawn=unknown"):
        train(*data, "data.undrawn=unknown", f"objective._target_={__name__}.OwnLoss", name="own")
