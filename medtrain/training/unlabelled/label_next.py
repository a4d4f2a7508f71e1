"""`label_next.csv`: the unlabelled scans that the final weights would gain most from having a mask for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from ignite.engine import Engine

from medtrain import console
from medtrain.distributed.world import World
from medtrain.files import write_text
from medtrain.findings import Code
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Progress
from medtrain.imaging.volumes import Volume
from medtrain.runs.folder import RunDir, writing
from medtrain.runtime.scan_prediction import ScanPredictor
from medtrain.tables import CaseTable, case_key
from medtrain.text import as_cell, counted, some
from medtrain.training.costs import mean_cost
from medtrain.training.experiment import Experiment
from medtrain.training.unlabelled.scans import UnlabelledScans

COLUMNS = ("case", "doubt", "note", "source")
SHARE_OF_TRAINING = 0.05
"""What rating may cost."""
_FEWEST_VOXELS, _FEWEST_SCANS, _MOST_SCANS = 3e6, 8, 1000
_READING_COST = 0.35
"""Of a voxel, with its preprocessing and review, against a voxel of a training step."""
_MOST_LABELLED = 200
_THUMBNAIL = 6
_ODD = (Code.ODD_SPACING, Code.ODD_FIELD_OF_VIEW, Code.COARSE_SCAN, Code.ODD_INTENSITIES)
_FEW_ODD_SCANS, _FEW_ODD_SHARE = 3, 0.15


@dataclass(frozen=True)
class Rating:
    doubt: int
    """As in `review.csv`, of a model with no calibration."""
    descriptor: np.ndarray
    """Scans that look alike have near ones."""
    oddity: str = ""


class LabelNext:
    """It runs once the results are written, so a scan that cannot be read or a kill costs nothing but the list."""

    def __init__(
        self,
        experiment: Experiment,
        scans: UnlabelledScans,
        network: torch.nn.Module,
        run: RunDir,
        progress: Progress,
        world: World,
    ) -> None:
        self._experiment, self._network, self._run = experiment, network, run
        self._progress, self._world = progress, world
        self._scans, self._pool = scans, scans.cases
        spec, overlap, training = experiment.plan.spec, experiment.config.validation.overlap, scans.voxels_of_training
        shapes = scans.labelled_shapes
        per_scan = mean_cost(shapes, spec, overlap, scans.gpu_waits) + _READING_COST * fmean(map(math.prod, shapes))
        affordable = int(max(SHARE_OF_TRAINING * training, _FEWEST_VOXELS) / per_scan)
        self._count = min(max(affordable, _FEWEST_SCANS), _MOST_SCANS, len(self._pool))
        self.share_of_budget = min(self._count * per_scan / training, 2 * SHARE_OF_TRAINING)

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(RunEvents.RUN_REQUESTED, self._write_if_outdated)
        trainer.add_event_handler(RunEvents.RUN_CLOSING, self._write)

    def _table(self) -> CaseTable:
        return CaseTable.open(self._run.label_next, ["doubt"])

    def _write_if_outdated(self) -> None:
        def is_outdated() -> bool:
            return self._table().by_case().keys() != set(map(case_key, self._pool))

        if self._progress.finished_before and self._world.on_main(is_outdated):
            self._write()
        if self._progress.finished_before and self._run.submitted.exists():
            console.say(f"To train on the masks that have been submitted: medtrain train --next-round {self._run.path}")

    def _write(self) -> None:
        world = self._world
        if not self._progress.is_over or self._progress.signal or not self._pool:
            return
        names, scans, predictor = list(self._pool), self._scans, self._scans.predictor(self._network)
        mine = names[: self._count][world.rank :: world.size]
        outcomes = scans.divided(
            lambda name: scans.use_if_fit(name, predictor, lambda scan, _: _rating(predictor, scan)),
            console.track(mine, "Unlabelled scans", len(mine)),
        )
        if outcomes is None:
            console.say(f"Stopped before {self._run.label_next} was written. The same command writes it.")
        else:
            world.on_main(lambda: self._save(outcomes, unrated=names[self._count :]))

    def _labelled(self) -> list[np.ndarray]:
        experiment, descriptors = self._experiment, []
        names = sorted(experiment.split.train)
        names = names[:: math.ceil(len(names) / _MOST_LABELLED)]
        for name in console.track(names, "Labelled scans", len(names)):
            structures = experiment.dataset.stats[name].structures(experiment.plan.spec.labels)
            looks = _looks(experiment.cache.open(name).image)
            descriptors.append(_descriptor(looks, [each.millilitres for each in structures]))
        return descriptors

    def _save(self, outcomes: Mapping[str, Rating | str], unrated: Sequence[str]) -> None:
        ratings = {name: each for name, each in outcomes.items() if isinstance(each, Rating)}
        odd = {name: each.oddity for name, each in ratings.items() if each.oddity}
        # Where many are unlike the labelled scans, it is those that are too few, and these need masks the most.
        last = odd if len(odd) <= max(_FEW_ODD_SCANS, _FEW_ODD_SHARE * len(ratings)) else {}
        first = most_useful_first({name: each for name, each in ratings.items() if name not in last}, self._labelled())
        notes = dict.fromkeys(first, "") | dict.fromkeys(unrated, "Not rated, for lack of time.") | odd
        rows = [
            {
                "case": as_cell(name),
                "doubt": str(ratings[name].doubt) if name in ratings else "",
                "note": note,
                "source": as_cell(str(self._pool[name].images[0]).removeprefix(f"{self._experiment.dataset.root}/")),
            }
            for name, note in notes.items()
        ]
        table = self._table()
        with writing(table.path):
            write_text(table.path, table.rewritten(COLUMNS, rows))
        self._scans.show_unfit(outcomes)
        rated = f"{len(outcomes)} of {counted(len(self._pool), 'unlabelled scan')} rated"
        console.say(f"\nLabel next: {some(list(notes)[:5]) or 'none'} ({rated}, in {table.path}).")


def _rating(predictor: ScanPredictor, volume: Volume) -> Rating:
    scan = predictor.prepare(volume)
    looks = _looks(scan.images[0])
    review = predictor.review(*predictor.segment(scan), scan)
    oddity = " ".join(finding.message for finding in scan.findings if finding.code in _ODD)
    return Rating(review.doubt or 0, _descriptor(looks, list(review.millilitres.values())), oddity)


def most_useful_first(ratings: Mapping[str, Rating], labelled: Sequence[np.ndarray]) -> list[str]:
    """Greedily, by the Dice that a mask is expected to lack, times the distance to the nearest scan that has one.

    A distance counts only up to the usual one, or the strangest scans would always win.
    """
    if not ratings:
        return []
    names, points = list(ratings), np.array([each.descriptor for each in ratings.values()])
    lack = 1 - np.exp(-np.array([each.doubt + 1 for each in ratings.values()]) / 1000)
    distance = np.min([np.linalg.norm(points - point, axis=1) for point in labelled], axis=0)
    distance = np.minimum(distance, np.median(distance))
    order: list[int] = []
    while len(order) < len(names):
        gain = lack * distance
        gain[order] = -1
        order.append(int(gain.argmax()))
        distance = np.minimum(distance, np.linalg.norm(points - points[order[-1]], axis=1))
    return [names[position] for position in order]


def _looks(image: np.ndarray) -> list[np.ndarray]:
    """Of a preprocessed image: a thumbnail, and its size."""
    sample = image[:, *(slice(None, None, max(edge // (4 * _THUMBNAIL), 1)) for edge in image.shape[1:])]
    thumbnail = torch.nn.functional.adaptive_avg_pool3d(torch.tensor(sample, dtype=torch.float64), _THUMBNAIL)
    return [thumbnail.numpy().ravel(), np.log(image.shape[1:])]


def _descriptor(looks: Sequence[np.ndarray], millilitres: Sequence[float]) -> np.ndarray:
    """Each part weighs by its root mean square. It is rounded, so that the last bits of a sum decide nothing."""
    return np.concatenate([part / math.sqrt(len(part)) for part in (*looks, np.log1p(millilitres))]).round(4)
