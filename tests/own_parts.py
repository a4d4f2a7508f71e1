"""Networks, transforms, objectives and metrics as users write them, and a way to train with a piece of YAML."""

import json
from pathlib import Path

import numpy as np
import torch
from monai.engines import IterationEvents
from monai.losses import DiceLoss
from torch import nn


def with_yaml(folder, text, *overrides, name="run"):
    """Train the smoke preset for one step in this process, with `text` laid over it."""
    import medtrain

    (folder / "mine.yaml").write_text(f"defaults: [smoke]\n{text}\n")
    settings = [f"run.dir={folder / name}", "launch.device=cpu", "launch.threads=1", "trainer.max_steps=1", *overrides]
    medtrain.train(medtrain.load_config(folder / "mine.yaml", settings))
    return folder / name


class Net(nn.Module):
    """`form` says how the logits are returned, and `frozen` how the body is frozen."""

    def __init__(self, in_channels, out_channels, form="plain", frozen=None):
        super().__init__()
        self.body = nn.Sequential(nn.Conv3d(in_channels, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU())
        self.head, self.form = nn.Conv3d(4, out_channels, 1), form
        if frozen in ("weights", "both"):
            self.body.requires_grad_(False)
        if frozen == "both":
            self.body.eval()
        if frozen == "norm":
            self.body[1].eval()
        if frozen == "left in eval":
            self.eval()

    def forward(self, image):
        features = self.body(image)
        logits = self.head(features)
        return {
            "plain": lambda: logits,
            "dict": lambda: {"features": features, "out": logits},
            "lone": lambda: {"mask": logits, "size": 3},
            "unclear": lambda: {"a": logits, "b": logits},
            "coarsest first": lambda: [logits[..., ::2, ::2, ::2], logits],
            "softmax": lambda: logits.softmax(1),
            "sigmoid in eval": lambda: logits if self.training else logits.sigmoid(),
            "breaks in training": lambda: logits.view(7) if self.training else logits,
        }[self.form]()


class MeanByHand(nn.Module):
    def forward(self, logits, target):
        return -logits.log_softmax(1).gather(1, target.long()).mean()


class PrintingClient:
    """In place of a Neptune run and of a Polyaxon run, which would need servers."""

    def __init__(self, key=None, **_):
        self.key = key

    def __getitem__(self, key):
        return PrintingClient(key)

    def __setitem__(self, key, value):
        pass

    def append(self, value, step):
        print(f"neptune {self.key} {step} {value}", flush=True)

    def log_metrics(self, step, **values):
        for key, value in values.items():
            print(f"polyaxon {key} {step} {value}", flush=True)

    def stop(self):
        pass

    end = stop


class Wrapped(nn.Module):
    def __init__(self, activate):
        super().__init__()
        self.inner, self.activate = DiceLoss(to_onehot_y=True), activate

    def forward(self, logits, target):
        return self.inner(logits.softmax(1) if self.activate else logits, target)


class RawDice:
    def __call__(self, logits, target):
        wanted = target == torch.arange(logits.shape[1]).view(1, -1, 1, 1, 1)
        return 1 - (2 * (logits * wanted).sum((2, 3, 4)) / (logits + wanted).sum((2, 3, 4))).mean()


class Negated:
    def __call__(self, logits, target):
        return -nn.functional.cross_entropy(logits, target[:, 0].long())


class FlipAndRename:
    def __call__(self, sample):
        if np.random.random() < 0.5:
            return sample
        label = sample["label"].flip(1)
        return {**sample, "image": sample["image"].flip(1), "label": torch.where(label > 0, 3 - label, 0)}


class BlursLate:
    """Spoils the label only after the first patches."""

    def __init__(self):
        self.calls = 0

    def __call__(self, sample):
        self.calls += 1
        return {**sample, "label": sample["label"] + 0.5 * (self.calls > 16) * np.random.uniform(0.1, 0.2)}


class TwoTerms:
    def __call__(self, network, loss, image, target):
        logits = network(image)
        return {"fit": loss(logits, target), "size": 0.01 * logits.square().mean()}, logits


def predicted_ml(prediction, target, spacing):
    return prediction.sum() * np.prod(spacing) / 1000


def no_gain(_engine):
    return 0.0


def set_dropout(network, value):
    network.dropout = value


class Watch:
    """Notes, in a file for each rank, what other handlers have set when each step begins."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def attach(self, engine):
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self.note)

    def note(self, engine):
        group = engine.optimizer.param_groups[0]
        seen = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        seen |= {"dropout": engine.network.dropout, "gain": engine.state.gain}
        with (self.folder / f"seen-{engine.state.rank}.jsonl").open("a") as file:
            print(json.dumps(seen), file=file)
