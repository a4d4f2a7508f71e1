"""The same patches, gradients and scores on any number of ranks, each against plain PyTorch in one process."""

import hashlib
import os
import shutil
from copy import deepcopy
from pathlib import Path

import plugins
import pytest
import torch
from jobs import assert_same_bits, component, history, summary, weights
from monai.losses import DiceLoss
from monai.networks.nets import DynUNet, UNet

from medtrain.scoring.table import read_cases

RATE = 0.05
PLAIN_SGD = [*component("optimizer", "torch.optim.SGD", lr=RATE), "scheduler=constant", "trainer.max_steps=3"]
DICE = DiceLoss(softmax=True, to_onehot_y=True)


def recorded(jobs, name, *overrides, ranks):
    recorder = component("handlers.recorder", "Recorder", folder="${run.dir}")
    return jobs.train(name, *PLAIN_SGD, "loss=dice", *recorder, *overrides, ranks=ranks)


def whole_batches(job):
    """Each step's samples from all ranks, in slot order, with rank 0's gradient and loss."""
    records = [torch.load(path) for path in sorted(job.wait().run.glob("rank-*.pt"))]
    steps = []
    for parts in zip(*(record["steps"] for record in records), strict=True):
        rows = {slot: (part, row) for part in parts for row, slot in enumerate(part["slot"])}
        merged = {
            key: [rows[slot][0][key][rows[slot][1]] for slot in sorted(rows)] for key in ("image", "label", "case")
        }
        stacked = {key: torch.stack(merged[key]) for key in ("image", "label")}
        steps.append(parts[0] | merged | stacked | {"parts": parts})
    return records[0]["initial"], steps


def assert_follows_plain_pytorch(job, network, objective, parts=None, clip=None):
    """Replay the job's batches through `objective`, and compare every loss, every gradient and the final state."""
    initial, steps = whole_batches(job)
    network.load_state_dict(initial)
    optimizer = torch.optim.SGD(network.parameters(), lr=RATE)
    assert len(steps) == 3
    for step in steps:
        optimizer.zero_grad()
        size = len(step["image"])
        pieces = zip(step["image"].split(parts or size), step["label"].split(parts or size), strict=True)
        loss = sum(objective(network, image.clone(), label) * len(image) / size for image, label in pieces)
        loss.backward()
        expected = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
        for part in step["parts"]:
            assert part["gradient"].keys() == expected.keys()
            scale = max(gradient.abs().max().item() for gradient in expected.values())
            torch.testing.assert_close(part["gradient"], expected, rtol=0, atol=1e-3 * scale)
        if clip:
            assert torch.nn.utils.clip_grad_norm_(network.parameters(), clip) > clip
        optimizer.step()
    torch.testing.assert_close(weights(job.run), dict(network.state_dict()), rtol=1e-4, atol=1e-5)
    return steps


def supervised(loss):
    return lambda network, image, label: loss(network(image), label)


def smoke_unet():
    return UNet(3, 2, 3, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)


def test_ranks_and_workers_only_divide_the_batch(jobs):
    settings = ["trainer.batch_size=5", "trainer.clip_grad_norm=0.01"]
    started = [
        recorded(jobs, f"on-{ranks}", *settings, f"data.workers={workers}", ranks=ranks)
        for ranks, workers in [(1, 0), (2, 2), (3, 1)]
    ]
    one, *others = [assert_follows_plain_pytorch(job, smoke_unet(), supervised(DICE), clip=0.01) for job in started]
    for steps in others:
        for ours, theirs in zip(one, steps, strict=True):
            assert ours["case"] == theirs["case"]
            assert torch.equal(ours["image"], theirs["image"])
            assert torch.equal(ours["label"], theirs["label"])
    assert [len(part["slot"]) for part in others[1][0]["parts"]] == [2, 2, 1]
    assert len({image.sum().item() for step in one for image in step["image"]}) == 15


@pytest.mark.parametrize(("batch", "parts"), [(7, [4, 3]), (4, [2, 2])], ids=["uneven", "idle-rank"])
def test_report_a_batch_norm_batch_dice_and_meta_tensors_with_accumulation(jobs, batch, parts):
    job = recorded(
        jobs,
        "run",
        *component("model", "BatchNormNet"),
        *component("transforms", "monai.transforms.RandFlipd", keys="[image,label]", prob=0.5),
        *[f"trainer.batch_size={batch}", "trainer.accumulation=2", "loss.batch=true"],
        ranks=3,
    )
    batch_dice = DiceLoss(softmax=True, to_onehot_y=True, batch=True)
    assert_follows_plain_pytorch(job, plugins.BatchNormNet(2, 3), supervised(batch_dice), parts)
    assert ("idle" in job.output) == (batch == 4)


def test_own_batch_dice_pools_its_sums_over_ranks(jobs):
    job = recorded(jobs, "run", "loss=dice_ce", "loss.batch=true", "trainer.batch_size=3", ranks=2)
    dice = DiceLoss(softmax=True, to_onehot_y=True, batch=True, include_background=False)

    def objective(network, image, label):
        logits = network(image)
        return dice(logits, label) + torch.nn.functional.cross_entropy(logits, label[:, 0].long())

    assert_follows_plain_pytorch(job, smoke_unet(), objective)


def test_report_b_deep_supervision_with_nine_patches_on_two_ranks(jobs):
    job = recorded(jobs, "run", "model=dynunet", "trainer.batch_size=9", ranks=2)

    def objective(network, image, label):
        main, enlarged = network(image).unbind(1)
        auxiliary, its_label = enlarged[:, :, ::2, ::2, ::2], label[:, :, 1::2, 1::2, 1::2]
        return (2 * DICE(main, label) + DICE(auxiliary, its_label)) / 3

    network = DynUNet(3, 2, 3, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 16, 32], deep_supervision=True)
    steps = assert_follows_plain_pytorch(job, network, objective)
    assert steps[0]["gradient"]["deep_supervision_heads.0.conv.conv.weight"].abs().sum() > 0


def test_report_c_token_written_into_the_input(jobs, train):
    def cache_digest():
        entries = sorted(Path(os.environ["MEDTRAIN_CACHE"]).rglob("*.case"))
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in entries]

    settings = ["trainer.batch_size=2", "transforms=none"]
    probe = train(*PLAIN_SGD, *settings, *component("handlers.recorder", "Recorder", folder="${run.dir}"))
    peaks = [step["image"].amax((1, 2, 3, 4)) for step in torch.load(probe / "rank-0.pt")["steps"]]
    # Between the peaks of one step's two patches, so that one rank's mask is empty.
    threshold = max(peaks, key=max).mean().item()
    before = cache_digest()
    job = recorded(jobs, "ranks", *settings, *component("model", "TokenNet", threshold=threshold), ranks=2)
    steps = assert_follows_plain_pytorch(job, plugins.TokenNet(2, 3, threshold), supervised(DICE))

    masked = [[bool((part["image"] > threshold).any()) for part in step["parts"]] for step in steps]
    assert any(sum(ranks) == 1 for ranks in masked), "the batch itself must stay as it was, too"
    assert weights(job.run)["token"] != 0.5
    assert before and cache_digest() == before


def test_report_e_two_forwards_with_spectral_and_batch_norm(jobs):
    job = recorded(
        jobs, "run", *component("model", "spectral_net"), "objective=consistency", "trainer.batch_size=3", ranks=2
    )

    def objective(network, image, label):
        first, second = network(image), network(image * 0.9)
        return (DICE(first, label) + DICE(second, label)) / 2 + 0.1 * (first - second).square().mean()

    assert_follows_plain_pytorch(job, plugins.spectral_net(2, 3), objective)


@pytest.mark.parametrize(
    "model", [["model.dropout=0.2"], component("model", "spectral_dropout_net")], ids=["unet", "spectral"]
)
def test_exact_mode_gives_the_same_bits(jobs, model):
    settings = ["trainer.exact=true", "optimizer=adam", "trainer.batch_size=5", "trainer.clip_grad_norm=0.5", *model]
    one = jobs.train("one", *settings, "launch.threads=2")
    two = jobs.train("two", *settings, "data.workers=1", ranks=2)
    three = jobs.train("three", *settings, "trainer.accumulation=2", ranks=3)
    for job in (two, three):
        assert_same_bits(one.wait().run, job.wait().run)
        assert [step["loss"] for step in history(job.run)] == [step["loss"] for step in history(one.run)]
        assert read_cases(job.run / "cases.csv") == read_cases(one.run / "cases.csv")


def test_exact_mode_with_a_loss_scaler_and_an_idle_rank(jobs):
    settings = ["trainer.exact=true", "trainer.precision=fp16", "trainer.batch_size=1"]
    one, two = (jobs.train(f"on-{ranks}", *settings, ranks=ranks) for ranks in (1, 2))
    assert_same_bits(one.wait().run, two.wait().run)


def test_exact_mode_gives_the_true_gradient(jobs):
    job = recorded(jobs, "run", "trainer.exact=true", "trainer.batch_size=3", ranks=2)
    assert_follows_plain_pytorch(job, smoke_unet(), supervised(DICE))


def test_one_checkpoint_scores_the_same_on_one_to_four_ranks(jobs, train):
    settings = [
        *["data.folds=4", "trainer.max_steps=40", "launch.threads=1"],
        *component("metrics.iou", "monai.metrics.MeanIoU", include_background="false"),
        *component("metrics.error", "ignite.metrics.RootMeanSquaredError"),
    ]
    trained = train(*settings)
    expected, scores = summary(trained), read_cases(trained / "cases.csv")
    assert expected["cases"] == 3
    assert 0 < expected["metrics"]["iou"] < 1
    started = []
    for ranks in (2, 3, 4):
        shutil.copytree(
            trained, jobs.folder / f"on-{ranks}", ignore=shutil.ignore_patterns("summary.json", "cases.csv")
        )
        started.append(jobs.train(f"on-{ranks}", *settings, ranks=ranks))
    for ranks, job in enumerate(started, start=2):
        assert read_cases(job.wait().run / "cases.csv") == scores
        assert summary(job.run)["world_size"] == ranks
        assert summary(job.run)["metrics"] == expected["metrics"]


def test_a_copy_of_a_network_works_outside_a_step():
    from medtrain.distributed.whole_batch import synchronise_batch_norms

    network, image = plugins.BatchNormNet(2, 3), torch.rand(2, 2, 4, 4, 4)
    plain = deepcopy(network)
    synchronise_batch_norms(network)
    copy = deepcopy(network)
    assert torch.equal(copy(image), plain(image))
    assert (copy.norm.num_batches_tracked, network.norm.num_batches_tracked) == (1, 0)
