"""Learning from unlabelled scans. Several times in a run, a teacher segments some, and its surest masks then train.

The teacher is a moving average of the network. It sees whole scans with no augmentation, and the network then sees
augmented patches of them. The step does not change, so any network, loss and objective learn this way.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from ignite.engine import Engine

from medtrain import console
from medtrain.datasets.splits.trained_on import add_unlabelled_set, fingerprint
from medtrain.distributed.world import World
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import PSEUDO_LABELS
from medtrain.patches.cache import CachedCase, CaseList
from medtrain.patches.seeds import Purpose, keyed_seed, seed_globals
from medtrain.planning.pace import schedule_position
from medtrain.planning.plan import TrainPlan
from medtrain.runs.folder import RunDir, writing
from medtrain.runs.weights import snapshot
from medtrain.runtime.spec import ModelSpec
from medtrain.text import counted
from medtrain.training.components.learner import fresh_network
from medtrain.training.costs import mean_cost
from medtrain.training.experiment import Experiment
from medtrain.training.loader import StepLoader
from medtrain.training.state import TrainState
from medtrain.training.step.update import WeightAverage
from medtrain.training.unlabelled.offsets import offsets_from, surplus_voxels
from medtrain.training.unlabelled.pseudo_labels import PackedMask, PseudoLabeller, Rated, on_own_grid
from medtrain.training.unlabelled.scans import UnlabelledScans, result_or_cause

RENEWALS = (0.4, 0.5, 0.6, 0.7, 0.8)
"""The points of the schedule at which the pseudo-labels are made anew. The network would never outgrow the
masks of an earlier teacher."""
FIRST_KEPT_SHARE = 0.5
"""Of the masks, the most trusted. It rises towards all of them as the teacher improves."""
LEAST_TRUST = 0.5
_COST_OVER_SHARE = 0.3
"""What the teacher may add to the cost of training, for each share of the patches that its masks get."""
_LEAST_COST = 2e5
_OVERLAP = 0.25
_FEWEST_TO_MIRROR = 16
_MOST_FOR_OFFSETS = 8
_TURNS = 3
"""Each renewal takes the next of so many batches of scans."""
_MOST_VOXELS = 2**30
"""Of one batch, since each rank holds its masks."""
_AVERAGED_EVERY, _DECAY = 4, 0.96


class SelfTraining:
    """Its state is the same on every rank, and goes into checkpoints. The masks are written nowhere else."""

    def __init__(self, experiment: Experiment, scans: UnlabelledScans, state: TrainState, world: World) -> None:
        self._experiment, self._scans, self._world, self._progress = experiment, scans, world, state.progress
        config, plan = experiment.config, experiment.plan
        self._teacher = fresh_network(config, plan, world)[0].requires_grad_(False)
        self._average = WeightAverage(state.network, self._teacher, _DECAY, world.device)
        dataset, names = experiment.dataset, sorted(experiment.split.train)
        labelled, undrawn = [dataset.stats[name] for name in names], [dataset.cases[name].unknown for name in names]
        self._labeller = PseudoLabeller(plan.spec.labels, labelled, undrawn, config.data.postprocess)

        expected, _ = _affordable(plan, scans, scans.labelled_shapes)
        pool = scans.cached(_TURNS * expected, scans.predictor(self._teacher))
        # The labelled cases may have been cropped, and the others not.
        shapes = [experiment.cache.open(name).label.shape for name in pool] or scans.labelled_shapes
        self._at_once, self._teacher_spec = _affordable(plan, scans, shapes)
        self._pool = dict(list(pool.items())[: _TURNS * self._at_once])

        self._averaged = self._renewed_at = 0
        self._masks: dict[str, PackedMask] = {}

    @property
    def names(self) -> list[str]:
        """Of the scans that may get a pseudo-label."""
        return list(self._pool)

    def attach(self, trainer: Engine, run: RunDir, loader: StepLoader) -> None:
        """Before the vote and the checkpoint, which then hold all that a step's end has brought."""
        self._run, self._loader = run, loader
        trainer.add_event_handler(RunEvents.RESUMED, self._take_up)
        trainer.add_event_handler(RunEvents.STEP_ENDED, self._after_step)

    def seconds_ahead(self, budget: float, spent: float) -> float:
        """What the renewals that are left will take of a time budget, of which those so far have `spent` some."""
        if not (done := self._renewals_until(self._renewed_at)):
            return budget * _COST_OVER_SHARE * self._experiment.plan.unlabelled_share * bool(self._pool)
        return spent / done * (len(RENEWALS) - done)

    def _take_up(self, trainer: Any) -> None:
        self._hand_over()
        if self._is_due:  # A signal has cut the renewal short, or the scans are new.
            self._renew(trainer)

    def _after_step(self, trainer: Any) -> None:
        if self._progress.step % _AVERAGED_EVERY == 0:
            self._update_teacher()
        if self._is_due:
            self._renew(trainer)

    def _update_teacher(self) -> None:
        self._averaged += 1
        self._average.send_share(self._averaged)
        self._average.update()

    def _renewals_until(self, step: int) -> int:
        return bisect_right(
            RENEWALS, schedule_position(self._progress.pace, step) / self._experiment.plan.schedule_steps
        )

    @property
    def _is_due(self) -> bool:
        passed = self._renewals_until(self._progress.step) - self._renewals_until(self._renewed_at)
        was_fruitless = self._renewed_at and not self._masks
        return passed >= (2 if was_fruitless else 1) and bool(self._pool) and not self._progress.is_over

    def _renew(self, trainer: Any) -> None:
        trainer.catch_up()  # The ranks then vote before the next step, so none follows a renewal that is cut short.
        if not self._averaged:
            self._update_teacher()
        number = self._renewals_until(self._progress.step) - 1
        with trainer.stopwatch.measuring(PSEUDO_LABELS):
            if (rated := self._rated(number)) is None:
                return
            kept_share = FIRST_KEPT_SHARE + (1 - FIRST_KEPT_SHARE) * number / len(RENEWALS)
            surest = sorted(rated, key=lambda name: -rated[name].trust)[: math.ceil(kept_share * len(rated))]
            self._masks = {name: rated[name].mask for name in surest if rated[name].trust >= LEAST_TRUST}
            self._renewed_at = self._progress.step
            self._progress.unlabelled_scans |= self._masks.keys()
            self._hand_over()
        report = "no pseudo-labels, since the network is not yet sure of every structure"
        if self._masks:
            trust = fmean(rated[name].trust for name in self._masks)
            report = f"pseudo-labels for {len(self._masks)} of {counted(len(rated), 'scan')}, expected Dice {trust:.2f}"
        console.say(f"Step {self._progress.step}: {report}.")

    def _rated(self, number: int) -> dict[str, Rated] | None:
        """Empty if the first few scans show that the teacher is unsure, and `None` after a signal."""
        experiment, world = self._experiment, self._world
        names = _in_turn(self.names, number, self._at_once)
        segmenter = self._scans.segmenter(self._teacher, self._teacher_spec, _OVERLAP)

        def opened(name: str) -> CachedCase:
            seed_globals(keyed_seed(experiment.config.seed, Purpose.TEACHER, number), world.device)
            return experiment.cache.open(name)

        def surplus(name: str) -> np.ndarray:
            case = opened(name)
            member, strips = on_own_grid(segmenter, case.image)
            return surplus_voxels(member.logits, strips, case.label, segmenter.spec)

        few = math.ceil(len(names) / 4)
        count = min(math.ceil(self._at_once / 4), _MOST_FOR_OFFSETS)
        labelled = _in_turn(sorted(experiment.split.train), number, count)
        if (surpluses := self._scans.divided(surplus, labelled[world.rank :: world.size])) is None:
            return None
        offsets = offsets_from(surpluses.values())

        def rated(name: str) -> Rated | str:
            return result_or_cause(lambda: self._labeller(segmenter, opened(name).image, offsets))

        def rate(some: list[str]) -> dict[str, Rated] | None:
            if (outcomes := self._scans.divided(rated, some[world.rank :: world.size])) is None:
                return None
            self._scans.show_unfit(outcomes)
            return {name: each for name, each in outcomes.items() if isinstance(each, Rated)}

        if (first := rate(names[:few])) is None:
            return None
        # A teacher that is still learning would hold the network back.
        if max((each.trust for each in first.values()), default=0) < experiment.config.data.teacher_dice:
            return {}
        return None if (others := rate(names[few:])) is None else dict(sorted((first | others).items()))

    def _hand_over(self) -> None:
        """From the next step on, the sampler draws from these masks."""
        if self._masks:
            self._world.on_main(self._record_scans)
        sampler, labels = self._loader.sampler, self._experiment.plan.spec.labels
        pseudo_labels = {name: mask.unpacked(labels) for name, mask in self._masks.items()}
        cases = CaseList(self._experiment.cache, sampler.names, pseudo_labels)
        trusted = [index for index, name in enumerate(sampler.names) if name in pseudo_labels]
        self._loader.use(replace(sampler, cases=cases, pseudo_labelled=trusted))

    def _record_scans(self) -> None:
        """If one gets a mask later, it is no fair test of this model."""
        fingerprints = [fingerprint(self._scans.cases[name], each.scan_digest) for name, each in self._pool.items()]
        with writing(self._run.trained_on):
            add_unlabelled_set(self._run.trained_on, fingerprints)

    def state_dict(self) -> dict[str, Any]:
        return {
            "teacher": snapshot(self._teacher.state_dict()),
            "averaged": self._averaged,
            "renewed_at": self._renewed_at,
            "masks": {name: [self._pool[name].scan_digest, *mask.stored()] for name, mask in self._masks.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The mask of a scan that has gone or changed since is dropped."""
        self._teacher.load_state_dict(state["teacher"])
        self._averaged, self._renewed_at = state["averaged"], state["renewed_at"]
        masks = {
            name: PackedMask.restored(stored)
            for name, (digest, *stored) in state["masks"].items()
            if name in self._pool and self._pool[name].scan_digest == digest
        }
        cache = self._experiment.cache
        self._masks = {name: mask for name, mask in masks.items() if mask.shape == cache.open(name).label.shape}


def _in_turn(names: list[str], turn: int, count: int) -> list[str]:
    first = turn * count % len(names)
    return (names[first:] + names[:first])[:count]


def _affordable(plan: TrainPlan, scans: UnlabelledScans, shapes: Sequence[Sequence[int]]) -> tuple[int, ModelSpec]:
    """How many such scans a renewal has the time for, and the teacher's spec. It mirrors them if it can."""
    allowed = max(_COST_OVER_SHARE * plan.unlabelled_share * scans.voxels_of_training / len(RENEWALS), _LEAST_COST)

    def count(spec: ModelSpec) -> float:
        return allowed / mean_cost(shapes, spec, _OVERLAP, scans.gpu_waits)

    spec = replace(plan.spec, always_mirrors=count(replace(plan.spec, always_mirrors=True)) >= _FEWEST_TO_MIRROR)
    return int(min(count(spec), _MOST_VOXELS / fmean(map(math.prod, shapes)))), spec
