"""Handlers that time a run from within. Each writes its result as JSON to `path`."""

import json
import statistics
import threading
import time
import timeit
from copy import deepcopy
from pathlib import Path

import psutil
import torch
from ignite.engine import Events

from medtrain.handlers.events import RunEvents


class BareLoop:
    """Runs a bare step after each real one, so that both meet the same noise, and gives the ratios of their times.

    The bare step has the same tuned network, loss and optimiser, and is handed its batch for free.
    """

    def __init__(self, path):
        self.path, self.ratios, self.left_at = Path(path), [], None

    def attach(self, engine):
        self.network, self.optimizer = deepcopy((engine.network, engine.optimizer))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.compare)
        engine.add_event_handler(Events.COMPLETED, lambda: self.path.write_text(json.dumps(self.ratios)))

    def compare(self, engine):
        arrived_at = time.perf_counter()
        image = engine.state.batch["image"].contiguous(memory_format=torch.channels_last_3d)
        started = time.perf_counter()
        self.optimizer.zero_grad()
        engine.loss_function(self.network.train()(image), engine.state.batch["label"]).backward()
        self.optimizer.step()
        ended = time.perf_counter()
        if self.left_at:
            self.ratios.append((arrived_at - self.left_at) / (ended - started))
        self.left_at = ended


class FedAndBare:
    """On a GPU: patches per second of the run's second half, and of a bare loop over its last batch."""

    def __init__(self, path):
        self.path, self.ends = Path(path), []

    def attach(self, engine):
        # A handler of ignite's own event would make the host wait at each step.
        engine.add_event_handler(RunEvents.STEP_ENDED, self.note)
        engine.add_event_handler(Events.COMPLETED, self.report)

    def note(self, engine):
        self.ends.append(time.perf_counter())
        self.batch = [engine.state.output[key] for key in ("image", "label")]
        if len(self.ends) == 2:
            torch.cuda.reset_peak_memory_stats()  # cuDNN's tuning takes whatever memory is free.

    def report(self, engine):
        learner, timed = engine._process_function.gradients.learner, self.ends[len(self.ends) // 2 :]
        gigabytes = torch.cuda.max_memory_allocated() / 1e9
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in timed:
            engine.optimizer.zero_grad()
            learner(*self.batch)[0].backward()
            engine.optimizer.step()
        torch.cuda.synchronize()
        size = len(self.batch[0])
        figures = {
            "patches/s": size * (len(timed) - 1) / (timed[-1] - timed[0]),
            "bare patches/s": size * len(timed) / (time.perf_counter() - started),
            "peak GB": gigabytes,
            "gradient MB": sum(weight.nbytes for weight in learner.trainable()) / 1e6,
        }
        self.path.write_text(json.dumps({name: round(figure, 1) for name, figure in figures.items()}))


class Guards:
    """The guards' share of a step. It is below the noise of two whole runs, so each guard is timed by itself."""

    def __init__(self, path):
        self.path, self.ends = Path(path), []

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.ends.append(self.clocks()))
        engine.add_event_handler(Events.COMPLETED, self.report)

    @staticmethod
    def clocks():
        watchdog = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("medtrain-")}
        threads = [thread for thread in psutil.Process().threads() if thread.id in watchdog]
        return time.perf_counter(), sum(thread.user_time + thread.system_time for thread in threads)

    def report(self, engine):
        world, parameters = engine._process_function.gradients.world, list(engine.network.parameters())
        image = engine.state.output["image"]
        guards = {
            "votes": lambda: (world.vote(0, 0, 0), world.total([0.0] * 8)),
            "finite gradient": lambda: torch.nn.utils.get_total_norm([weight.grad for weight in parameters]).item(),
            "copies of the input": lambda: (image.clone(), image.clone()),
            # DDP's search for unused parameters ends in one small all-reduce.
            "unused parameters": lambda: world.sum_(torch.zeros(len(parameters), dtype=torch.int32)),
        }
        (first, busy_at_first), (last, busy_at_last) = self.ends[0], self.ends[-1]
        step = (last - first) / (len(self.ends) - 1)
        shares = {
            name: statistics.fmean(timeit.repeat(guard, number=1, repeat=50)) / step for name, guard in guards.items()
        }
        if world.is_main:
            self.path.write_text(json.dumps(shares | {"watchdog": (busy_at_last - busy_at_first) / (last - first)}))
