"""Segment files with a trained run, on any number of ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medtrain import console
from medtrain.config.data_settings import data_description
from medtrain.config.schema import LaunchConfig
from medtrain.config.settings import seconds
from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts import find_inputs
from medtrain.distributed.launch import launch
from medtrain.distributed.world import World
from medtrain.errors import UserError
from medtrain.imaging.formats.registry import RESULT_EXTENSIONS
from medtrain.imaging.volumes import ReadOptions
from medtrain.inference.case_prediction import CasePredictor, Outcome, Outputs, raise_failures, rows_for_review
from medtrain.inference.options import PathLike, as_paths, check_model_options, require_one_of, require_within
from medtrain.inference.review import ReviewTable
from medtrain.inference.sharing import Sharing
from medtrain.inference.trained import TrainedRun, model_warnings, open_ensemble
from medtrain.nn.precision import numerics
from medtrain.text import counted, some


@dataclass(frozen=True)
class _Job:
    runs: Sequence[TrainedRun]
    cases: Sequence[Case]
    outputs: Outputs
    reading: ReadOptions
    overlap: float | None
    window_batch: int | None
    mirror: bool
    skip_existing: bool
    warnings: Sequence[str]

    def review_table(self) -> ReviewTable:
        return ReviewTable(self.outputs.folder, self.runs[0].plan.labels.structures)


def predict(
    run: PathLike | Iterable[PathLike],
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    format: str = "nifti",
    settings: Sequence[str] = (),
    weights: str = "final",
    mirror: bool = False,
    largest_component: bool = False,
    probabilities: bool = False,
    skip_existing: bool = False,
    trust_code: bool = False,
    overlap: float | None = None,
    window_batch: int | None = None,
    affine: str | None = None,
    max_voxels: int = ReadOptions.max_voxels,
    nproc: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    stall_timeout: str = LaunchConfig.stall_timeout,
    _fresh_process: bool = False,
) -> dict[str, Path]:
    """Write `out/<case>.nii.gz` for each scan in `inputs` and `out/review.csv`, and return the masks by case.

    Several runs are an ensemble. The options are those of `medtrain predict`, and `settings` are its `data.KEY=VALUE`
    arguments. A scan that fails does not stop the rest: they are all tried, and then one error names every failure.
    """
    check_model_options(weights, overlap, window_batch, affine, max_voxels)
    require_within("nproc", nproc, 1)
    require_within("threads", threads, 1)
    require_one_of("format", format, list(RESULT_EXTENSIONS))
    require_one_of("device", device, ("auto", "cpu", "cuda"))
    try:
        seconds(stall_timeout)
    except ValueError as error:
        raise UserError(f"--stall-timeout is not allowed: {error}") from None

    folders = as_paths(run)
    runs = open_ensemble(folders, weights, trust_code)
    plan, data, passed_over = runs[0].plan, data_description(runs[0].config.data, settings), list[str]()
    cases = find_inputs(as_paths(inputs), plan.in_channels, plan.channel_names, data, passed_over)
    outputs = Outputs(Path(out).absolute(), largest_component, probabilities, format=format)
    outputs.refuse_to_overwrite(cases)
    job = _Job(
        runs,
        cases,
        outputs,
        ReadOptions(affine or data.affine, max_voxels, data.resample),
        overlap,
        window_batch,
        mirror,
        skip_existing,
        [*passed_over, *model_warnings(folders, runs, mirror)],
    )
    launching = LaunchConfig(nproc=nproc, device=device, threads=threads, stall_timeout=stall_timeout)
    launch(partial(_predict_on_rank, job), launching, _fresh_process)
    return {case.name: outputs.mask(case) for case in cases}


def _predict_on_rank(job: _Job, world: World) -> None:
    networks = [run.load_network(world.device) for run in job.runs]
    cases, unreviewed = world.on_main(partial(_prepare, job))

    def predictor(sharing: Sharing | None) -> CasePredictor:
        map_batches = sharing.map_batches if sharing else None
        segmenters = [
            run.segmenter(network, world.device, job.overlap, job.window_batch, job.mirror, map_batches)
            for run, network in zip(job.runs, networks, strict=True)
        ]
        return CasePredictor(segmenters, job.reading, job.outputs, sharing)

    # Whole cases are dealt out while there is one for every rank; the ranks share the windows of those left over.
    dealt = len(cases) - len(cases) % world.size
    alone = predictor(None)
    together = predictor(Sharing(world))
    turns = [(alone, case) for case in cases[world.rank : dealt : world.size]]
    turns += [(together, case) for case in cases[dealt:]]
    outcomes = []
    with numerics(exact=False, device=world.device):
        for each, case in console.track(turns, "Predicting", len(turns)):
            world.watchdog.stop_if_signalled()
            outcomes.append(each.predict(case))
    outcomes += [alone.review(case) for case in unreviewed[world.rank :: world.size]]
    # Rank 0 writes the shared cases, so its word on them counts.
    by_case: dict[str, Outcome] = {}
    for outcomes_of_rank in reversed(world.gather(outcomes)):
        by_case |= {outcome.name: outcome for outcome in outcomes_of_rank}
    world.on_main(
        partial(_report, job, [by_case[case.name] for case in cases], [by_case[case.name] for case in unreviewed])
    )


def _prepare(job: _Job) -> tuple[list[Case], list[Case]]:
    """The cases that are still to do, and those that have a mask but no row in `review.csv`.

    One rank decides, because the others would see files that appear meanwhile.
    """
    job.outputs.make_folders()
    if len(job.runs) > 1:
        console.say(f"Averaging {len(job.runs)} networks.")
    for warning in job.warnings:
        console.warn(warning)
    skipped = {case.name for case in job.cases if job.skip_existing and job.outputs.is_finished(case)}
    table = job.review_table()
    table.withdraw({case.name for case in job.cases} - skipped)
    unreviewed = skipped - table.measured().keys()
    return [case for case in job.cases if case.name not in skipped], [
        case for case in job.cases if case.name in unreviewed
    ]


def _report(job: _Job, predicted: Sequence[Outcome], reviewed: Sequence[Outcome]) -> None:
    table = job.review_table()
    outcomes = [*predicted, *reviewed]
    warnings = table.measured() | {outcome.name: " ".join(outcome.findings.warnings) for outcome in outcomes}
    doubtful = [case.name for case in job.cases if warnings.get(case.name)]
    for name in doubtful:
        console.warn(f"{name}: {warnings[name]}")
    table.add(rows_for_review(outcomes))
    job.outputs.discard_notes(job.cases)

    written = sum(outcome.error is None for outcome in predicted)
    message = f"Wrote {counted(written, 'mask')} to {job.outputs.folder}"
    if skipped := len(job.cases) - len(predicted):
        message += f", and skipped {skipped} that {'was' if skipped == 1 else 'were'} there"
    console.say(f"{message}.")
    listed = f"the warnings on {counted(len(doubtful), 'case')}, and " if doubtful else ""
    console.say(f"{table.path.name} there has {listed}the volume of each label. The lowest expected Dice is first.")
    if uncalibrated := [run.folder for run in job.runs if run.calibration is None]:
        console.say(f"There is no calibration.json in {some(uncalibrated)}, so trust that order, but not the values.")
    raise_failures(predicted)
