"""What users plug in through `_target_`: networks, losses and handlers, sound and faulty."""

import os
import random
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import ignite.distributed as idist
import numpy as np
import torch
import torch.distributed as dist
from ignite.engine import Events
from ignite.metrics import Average
from monai.engines import IterationEvents
from torch import nn

import medtrain


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def mean_dice(engine):
    return engine.state.metrics["mean_dice"]


class Recorder:
    """Saves each step's batch and gradient, and the weights before the first, to `folder/rank-N.pt`."""

    def __init__(self, folder):
        self.folder, self.steps = Path(folder), []

    def attach(self, engine):
        self.initial = {name: tensor.clone() for name, tensor in engine.network.state_dict().items()}
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self.record)
        engine.add_event_handler(Events.COMPLETED, self.save)

    def record(self, engine):
        gradient = {name: p.grad.clone() for name, p in engine.network.named_parameters() if p.grad is not None}
        self.steps.append({**engine.state.batch, "gradient": gradient, "loss": engine.state.output["loss"]})

    def save(self):
        torch.save({"initial": self.initial, "steps": self.steps}, self.folder / f"rank-{rank()}.pt")


class Tally:
    """A handler with state, of the kinds that `weights_only` rejects, which steers the training."""

    def __init__(self):
        self.steps, self.epochs, self.losses = 0, 0, np.zeros(0)

    def attach(self, engine):
        engine.add_event_handler(Events.STARTED, self.__init__)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.count_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.count_epoch)

    def count_step(self, engine):
        self.steps += 1
        self.losses = np.append(self.losses, engine.state.output["loss"])
        with torch.no_grad():
            next(engine.network.parameters()).mul_(1 - 1e-4 * float(self.losses.sum() + self.epochs))

    def count_epoch(self):
        self.epochs += 1

    def state_dict(self):
        return {"steps": self.steps, "epochs": np.int64(self.epochs), "losses": self.losses}

    def load_state_dict(self, state):
        self.steps, self.epochs, self.losses = state["steps"], int(state["epochs"]), state["losses"]


class ForgetfulTally:
    __init__, attach, count_step, count_epoch = Tally.__init__, Tally.attach, Tally.count_step, Tally.count_epoch


class Fault:
    """Does `action` on one rank: at a step, in a validation or while a checkpoint is gathered.

    It writes the time to `marker` first, and does nothing if that file is there already.
    """

    def __init__(self, action, marker, when="training", on_rank=1, step=3, seconds=0):
        self.action, self.marker, self.when = action, Path(marker), when
        self.on_rank, self.step, self.seconds = on_rank, step, seconds

    def attach(self, engine):
        self.engine = engine
        if self.when == "training":
            engine.add_event_handler(Events.ITERATION_COMPLETED, self.strike)
        elif self.when == "validation":
            engine.evaluator.add_event_handler(Events.ITERATION_STARTED, self.strike)

    def state_dict(self):
        if self.when == "saving":
            self.strike()
        return {}

    def load_state_dict(self, state):
        assert state == {}

    def strike(self):
        if rank() == self.on_rank and self.engine.state.iteration >= self.step and not self.marker.exists():
            self.marker.write_text(f"{time.time()} {os.getpid()}")
            if self.action.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[self.action])
            else:
                getattr(self, self.action)()

    def exception(self):
        raise ZeroDivisionError("planted fault")

    def all_reduce(self):
        dist.all_reduce(torch.ones(1, device=idist.device()))  # stray all_reduce

    def barrier(self):
        idist.barrier()  # stray barrier

    def metric(self):
        average = Average()
        average.update(1.0)
        average.compute()  # stray metric

    def new_group(self):
        dist.new_group()

    def blocked_read(self):
        os.read(os.pipe()[0], 1)

    def sleep(self):
        time.sleep(self.seconds)

    def compile(self):
        def slow_backend(graph, _inputs):
            self.sleep()
            return graph

        torch.compile(lambda values: values + 1, backend=slow_backend)(torch.ones(1))

    def terminate(self):
        self.engine.terminate()

    def kill_worker(self):
        import psutil

        psutil.Process().children()[0].kill()


class Pace:
    """Slows each step, so that a test can act while the run is going."""

    def __init__(self, seconds, slower_if=None):
        self.seconds, self.slower_if = seconds, slower_if

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.pause)

    def pause(self):
        time.sleep(2 if self.slower_if and Path(self.slower_if).exists() else self.seconds)


class WriteMetrics:
    def __init__(self, path):
        self.path = Path(path)

    def attach(self, engine):
        engine.add_event_handler(Events.COMPLETED, lambda: self.path.write_text(repr(engine.state.metrics)))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class BatchNormNet(nn.Module):
    """A custom autograd function, batch norm and in-place activations."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.last = nn.Conv3d(in_channels, 4, 3, padding=1), nn.Conv3d(4, out_channels, 1)
        self.norm, self.relu = nn.BatchNorm3d(4), nn.ReLU(inplace=True)

    def forward(self, image):
        return self.last(self.relu(self.norm(self.relu(Scale.apply(self.first(image))))))


class TokenNet(nn.Module):
    """Writes a learned token over the brightest voxels of its input, and leaves it unused if there are none."""

    def __init__(self, in_channels, out_channels, threshold):
        super().__init__()
        self.token, self.threshold = nn.Parameter(torch.full((1,), 0.5)), threshold
        self.conv = nn.Conv3d(in_channels, out_channels, 3, padding=1)

    def forward(self, image):
        mask = image > self.threshold
        if mask.any():
            image[mask] = self.token
        return self.conv(image)


def spectral_net(in_channels, out_channels):
    first = nn.utils.spectral_norm(nn.Conv3d(in_channels, 4, 3, padding=1))
    return nn.Sequential(first, nn.BatchNorm3d(4), nn.Tanh(), nn.Conv3d(4, out_channels, 1))


def spectral_dropout_net(in_channels, out_channels):
    first = nn.utils.spectral_norm(nn.Conv3d(in_channels, 4, 3, padding=1))
    return nn.Sequential(first, nn.Dropout(0.3), nn.Tanh(), nn.Conv3d(4, out_channels, 1))


class DriftingNet(nn.Module):
    """Keeps a running mean of its own rank's inputs, writes into its input, and has a layer that it never calls."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv, self.spare = nn.Conv3d(in_channels, out_channels, 1), nn.Linear(1, 1)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, image):
        if self.training:
            self.level.lerp_(image.mean(), 0.5)
        return self.conv(image.mul_(2))


class SlowInEval(nn.Module):
    def __init__(self, in_channels, out_channels, seconds):
        super().__init__()
        self.conv, self.seconds = nn.Conv3d(in_channels, out_channels, 1), seconds

    def forward(self, image):
        time.sleep(0 if self.training else self.seconds)
        return self.conv(image)


class SummedLoss(nn.Module):
    """Grows with the batch, and does not say so."""

    def forward(self, logits, target):
        return nn.functional.cross_entropy(logits, target[:, 0].long(), reduction="sum")


class Poison:
    """Fills one case's patches with NaN."""

    def __init__(self, case):
        self.case = case

    def __call__(self, sample):
        return {**sample, "image": sample["image"] * float("nan")} if sample["case"] == self.case else sample


class RankZeroRate:
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: engine.optimizer.param_groups[0].update(lr=0.5))


class Beacon:
    """Shows where rank 0 is by touching a file, and lingers there, so that a kill can be aimed."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def attach(self, engine):
        if rank() == 0:
            engine.add_event_handler(Events.ITERATION_STARTED, lambda: self.show("step", 0.02))
            engine.evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: self.show("validation", 0.05))
            self.replace, Path.replace = Path.replace, lambda partial, target: self.slow_replace(partial, target)

    def slow_replace(self, partial, target):
        if Path(target).suffix == ".pt":
            self.show("mid-write", 0.1)
        return self.replace(partial, target)

    def show(self, moment, seconds):
        with suppress(FileNotFoundError):
            (self.folder / moment).touch()
        time.sleep(seconds)


class FullDisk:
    """From `step` on, the kernel refuses to let this process's files grow past `size` bytes."""

    def __init__(self, step, size):
        self.step, self.size = step, size

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=self.step), self.fill)

    def fill(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))


class Jitter:
    """Draws random numbers as an epoch and a step begin."""

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED | Events.EPOCH_STARTED, self.shake)

    def shake(self, engine):
        with torch.no_grad():
            next(engine.network.parameters()).add_(1e-3 * torch.randn(()))


class OddOptimizer(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__([{"params": parameters, "mode": signal.SIGHUP}], lr=0.1)


class Broken:
    """Only in a loader's worker, so that it passes the trial."""

    def __call__(self, sample):
        if torch.utils.data.get_worker_info() is None:
            return sample
        raise ZeroDivisionError("planted fault")


class Patient(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """A plateau scheduler whose name does not say so."""


class InfiniteOnOneRank:
    """An objective whose third loss is infinite on rank 1, with a finite gradient."""

    calls = 0

    def __call__(self, network, loss, image, target):
        self.calls += 1
        return {"fit": loss(network(image), target), "odd": torch.inf if (rank(), self.calls) == (1, 3) else 0.0}


class WideNet(nn.Sequential):
    def __init__(self, in_channels, out_channels, width):
        super().__init__(nn.Conv3d(in_channels, width, 1), nn.Conv3d(width, out_channels, 1))


class ThroughNumpy(nn.Module):
    """As a network or a loss, it needs its input's values."""

    def forward(self, given, *_):
        return given * float(given.detach().float().numpy().mean())


class RunsOut:
    def __call__(self, network, loss, image, target):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Unpooling(nn.Conv3d):
    """It has an operation with no deterministic form on any device."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, image):
        return nn.functional.max_unpool3d(*nn.functional.max_pool3d(super().forward(image), 2, return_indices=True), 2)


class SlowOnOneGpu:
    """An objective that keeps rank 1's GPU busy for 0.2 s or more, and its host not at all."""

    def __call__(self, network, loss, image, target):
        if rank() == 1:
            torch.cuda._sleep(600_000_000)  # In cycles.
        return loss(network(image), target)


def _signal_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        signal.raise_signal(signal.SIGTERM)


def fails_when_interrupted(in_channels, out_channels, marker):
    """Like a library that a signal catches in the middle of a change, so that its clean-up fails."""
    half_built = None
    try:
        _signal_once(marker)
        half_built = nn.Conv3d(in_channels, out_channels, 1)
    finally:
        half_built.train()
    return half_built


def carries_on_when_interrupted(in_channels, out_channels, marker):
    with suppress(BaseException):
        _signal_once(marker)
    return nn.Conv3d(in_channels, out_channels, 1)


class Quirky(medtrain.Supervised):
    """An objective that does on the host what no CUDA graph would repeat."""

    def __init__(self, quirk):
        self.quirk, self.calls = quirk, 0

    def __call__(self, network, loss, image, target):
        if self.quirk == "counts":
            self.calls += 1
        if self.quirk == "reads" and not target.any():
            image = image * 0
        gain = random.uniform(0.9, 1.1) if self.quirk == "draws" else 1
        return super().__call__(network, loss, image * gain, target)
