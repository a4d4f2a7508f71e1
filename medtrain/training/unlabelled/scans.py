"""Which unlabelled scans are fit to use, and how a network is run on them between steps."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from medtrain import console
from medtrain.datasets.dataset import Case
from medtrain.datasets.sources import file_digest
from medtrain.datasets.statistics import scan_digest
from medtrain.datasets.unlabelled import learnable
from medtrain.distributed.world import World
from medtrain.errors import MedtrainError, UserError, first_line
from medtrain.findings import Code, Finding, show
from medtrain.imaging.resampling import resampled_shape
from medtrain.imaging.volumes import Volume, read_image
from medtrain.memory import is_out_of_memory, usable_bytes
from medtrain.nn.precision import inference_dtype
from medtrain.patches.cache import MOST_THREADS
from medtrain.planning.screening.limits import network_shape
from medtrain.runtime.review.screening import oversize
from medtrain.runtime.scan_prediction import Choices, ScanPredictor
from medtrain.runtime.segmenter import Segmenter
from medtrain.runtime.spec import ModelSpec
from medtrain.runtime.views import turns_for
from medtrain.training.experiment import Experiment

T = TypeVar("T")

_MOST_SHAPES = 100


@dataclass(frozen=True)
class Admitted:
    file_digest: str
    scan_digest: str


class _Signalled(Exception):
    """A stop signal should not have to wait for the last scan."""


def result_or_cause(work: Callable[[], T]) -> T | str:
    """Of the work on one unlabelled scan, which is not worth the run if it is damaged or too large."""
    try:
        return work()
    except (MedtrainError, OSError, MemoryError, RuntimeError) as error:
        if not isinstance(error, MedtrainError | OSError) and not is_out_of_memory(error):
            raise
        return first_line(error)


class UnlabelledScans:
    """Those that a run may use. All ranks build this and call its methods together, unless one says otherwise."""

    def __init__(self, experiment: Experiment, world: World) -> None:
        self._experiment, self._world = experiment, world
        dataset, plan = experiment.dataset, experiment.plan
        # Rank 0's, since hosts may see a folder change at different moments.
        found = world.on_main(lambda: learnable(dataset, experiment.split))
        # Another order in each round of labelling, and the same one when a run is repeated.
        salt = f"{experiment.config.seed} {len(experiment.split.train)}"
        order = sorted(found, key=lambda name: hashlib.sha256(f"{salt} {name!a}".encode()).digest())
        self.cases: dict[str, Case] = {name: dataset.unlabelled.get(name, found[name]) for name in order}
        """In a random order, so that the first few are a fair sample."""
        self._shown: set[str] = set()

        sample = sorted(experiment.split.train)[:_MOST_SHAPES]
        self.labelled_shapes = [network_shape(dataset.stats[name], plan.spec) for name in sample]
        """What an unlabelled scan is expected to be like before it has been read."""
        self.voxels_of_training = plan.schedule_steps * plan.batch_size * math.prod(plan.spec.patch_size)
        """Costs are counted in voxels and not by the clock, so that any number of ranks takes the same scans."""
        self.gpu_waits = world.device.type == "cuda" and bool(plan.pace)
        """Whether the host's work on a scan costs many steps, as it does under a time budget."""

    def segmenter(self, network: torch.nn.Module, spec: ModelSpec, overlap: float) -> Segmenter:
        """For use in `divided`."""

        def until_signal(function: Callable[[Any], torch.Tensor], items: Sequence[Any]) -> Iterator[torch.Tensor]:
            for item in items:
                if self._world.watchdog.stop_signal:
                    raise _Signalled
                yield function(item)

        config, device = self._experiment.config, self._world.device
        self._world.copy_from_main_(list(network.buffers()))
        return Segmenter(
            network.eval(),
            spec,
            device,
            overlap=overlap,
            window_batch=config.validation.window_batch,
            autocast_dtype=inference_dtype(config.trainer.precision, device),
            map_batches=until_signal,
            profile=self._experiment.plan.profile,
        )

    def predictor(self, network: torch.nn.Module) -> ScanPredictor:
        config = self._experiment.config
        segmenter = self.segmenter(network, self._experiment.plan.spec, config.validation.overlap)
        choices = Choices(accept=config.data.accept or (), accept_by="data.accept=[{}]")
        return ScanPredictor([segmenter], "", config.data.max_voxels, choices)

    def divided(self, work: Callable[[str], T], names: Iterable[str]) -> dict[str, T] | None:
        """The results of all ranks' `names` in sorted order, or `None` if a signal has cut any rank short."""
        try:
            mine = {name: work(name) for name in names}
        except _Signalled:
            mine = None
        shards = self._world.gather(mine)
        return None if None in shards else dict(sorted(item for shard in shards for item in (shard or {}).items()))

    def use_if_fit(self, name: str, predictor: ScanPredictor, use: Callable[[Volume, str], T]) -> T | str:
        """What `use` makes of the scan and its digest, or why it is junk. One rank may call this alone."""

        def used() -> T:
            scan = read_image(self.cases[name].images, self._experiment.read_options)
            digest = scan_digest(scan.voxels)
            self._require_fit(scan, digest, predictor)
            return use(scan, digest)

        return result_or_cause(used)

    def _require_fit(self, scan: Volume, digest: str, predictor: ScanPredictor) -> None:
        # Under another name, a validation scan would otherwise be learned from.
        stats = self._experiment.dataset.stats
        if copies := [name for name, each in stats.items() if each.scan_digest == digest]:
            raise UserError(f"It is a copy of the labelled case {copies[0]}.")
        findings = predictor.scan_findings(scan)
        findings.raise_refusals(accept_by=predictor.choices.accept_by)
        if noise := [finding.text for finding in findings if finding.code is Code.NOISE]:
            raise UserError(noise[0])
        spec, grid, limit = predictor.spec, scan.grid, self._experiment.config.data.max_voxels
        turn = turns_for(spec, grid)[0]
        shape = resampled_shape(turn.each(grid.shape), turn.each(grid.spacing), spec.spacing, spec.slice_axis)
        if cause := oversize(shape, spec, limit, "data.max_voxels", usable_bytes()):
            raise UserError(f"It {cause}")

    def cached(self, count: int, predictor: ScanPredictor) -> dict[str, Admitted]:
        """Of the first `count` scans, those that are fit, once they are in every host's cache."""
        world, cache = self._world, self._experiment.cache
        threads, names = min(world.cores * world.ranks_on_host, MOST_THREADS), list(self.cases)[:count]

        def into_cache(name: str, _scan: Volume, digest: str) -> Admitted:
            outcome = Admitted(file_digest(self.cases[name]), digest)
            cache.add(name, self.cases[name], outcome.file_digest)
            cache.ensure(name)
            return outcome

        def admit(name: str) -> Admitted | str:
            return self.use_if_fit(name, predictor, partial(into_cache, name))

        mine = None
        if world.leads_host:
            pool = ThreadPoolExecutor(threads)
            try:
                mine = dict(zip(names, console.track(pool.map(admit, names), "Unlabelled", len(names)), strict=True))
            finally:
                pool.shutdown(cancel_futures=True)
        first, *others = (each for each in world.gather(mine) if each is not None)
        self.show_unfit(first)
        admitted = {
            name: outcome
            for name, outcome in first.items()
            if isinstance(outcome, Admitted) and all(other[name] == outcome for other in others)
        }
        for name, outcome in admitted.items():
            cache.add(name, self.cases[name], outcome.file_digest)
        if world.leads_host:
            cache.tidy()
        return admitted

    def show_unfit(self, outcomes: Mapping[str, object]) -> None:
        """Each scan once. One rank may call this alone."""
        unfit = {name: cause for name, cause in outcomes.items() if isinstance(cause, str) and name not in self._shown}
        self._shown |= unfit.keys()
        show(
            Finding(Code.FILES_LEFT_OUT, f"This unlabelled scan is passed over. {cause}", case=name)
            for name, cause in sorted(unfit.items())
        )
