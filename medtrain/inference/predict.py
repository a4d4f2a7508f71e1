"""Segment files with a trained run, on any number of ranks."""

import os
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
from medtrain.inference.case_prediction import CasePredictor, Outcome, Outputs, raise_failures
from medtrain.inference.review import ReviewTable
from medtrain.inference.segmenter import Segmenter
from medtrain.inference.sharing import Sharing
from medtrain.inference.trained import TrainedRun, missing_folds, open_runs
from medtrain.nn.precision import inference_dtype, numerics
from medtrain.text import counted

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class _Job:
    runs: Sequence[TrainedRun]
    cases: Sequence[Case]
    outputs: Outputs
    reading: ReadOptions
    overlap: float
    window_batch: int
    mirror: bool
    skip_existing: bool
    ensemble_warning: str | None
    input_warnings: Sequence[str]

    def review_table(self) -> ReviewTable:
        return ReviewTable(self.outputs.folder, self.runs[0].plan.labels.structures)


def predict(
    run: PathLike,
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

    The options are those of `medtrain predict`, and `settings` are its `data.KEY=VALUE` arguments. A scan that fails
    does not stop the rest: they are all tried, and then one error names every failure.
    """
    _require_within("overlap", overlap, 0, 0.9)
    counts = {"window-batch": window_batch, "max-voxels": max_voxels, "nproc": nproc, "threads": threads}
    for name, count in counts.items():
        _require_within(name, count, 1, None)
    _require_one_of("format", format, list(RESULT_EXTENSIONS))
    _require_one_of("weights", weights, ("final", "best"))
    _require_one_of("affine", affine, ("qform", "sform"))
    _require_one_of("device", device, ("auto", "cpu", "cuda"))
    try:
        seconds(stall_timeout)
    except ValueError as error:
        raise UserError(f"--stall-timeout is not allowed: {error}") from None

    runs = open_runs(Path(run), weights, trust_code)
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    plan, data, passed_over = runs[0].plan, data_description(runs[0].config.data, settings), list[str]()
    cases = find_inputs([Path(path) for path in paths], plan.in_channels, plan.channel_names, data, passed_over)
    outputs = Outputs(Path(out).absolute(), largest_component, probabilities, format=format)
    outputs.refuse_to_overwrite(cases)
    trained_with = runs[0].config
    job = _Job(
        runs,
        cases,
        outputs,
        ReadOptions(affine or data.affine, max_voxels, data.resample),
        trained_with.validation.overlap if overlap is None else overlap,
        window_batch or trained_with.validation.window_batch,
        mirror,
        skip_existing,
        missing_folds(Path(run)),
        passed_over,
    )
    launching = LaunchConfig(nproc=nproc, device=device, threads=threads, stall_timeout=stall_timeout)
    launch(partial(_predict_on_rank, job), launching, _fresh_process)
    return {case.name: outputs.mask(case) for case in cases}


def _require_within(option: str, value: float | None, least: float, most: float | None) -> None:
    if value is not None and not (value >= least and (most is None or value <= most)):
        wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UserError(f"--{option} is {value}. Give a number {wanted}.")


def _require_one_of(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"--{option} is '{value}'. Give one of: {', '.join(choices)}.")


def _predict_on_rank(job: _Job, world: World) -> None:
    networks = [run.load_network(world.device) for run in job.runs]
    cases, unreviewed = world.on_main(partial(_prepare, job))

    def predictor(sharing: Sharing | None) -> CasePredictor:
        segmenters = [
            Segmenter(
                network,
                run.plan,
                world.device,
                job.overlap,
                job.window_batch,
                job.mirror,
                inference_dtype(run.config.trainer.precision, world.device),
                sharing.map_batches if sharing else None,
            )
            for run, network in zip(job.runs, networks, strict=True)
        ]
        return CasePredictor(segmenters, job.reading, job.outputs, sharing)

    # Whole cases are dealt out while there is one for every rank; the ranks share the windows of those left over.
    dealt = len(cases) - len(cases) % world.size
    alone = predictor(None)
    together = predictor(Sharing(world))
    turns = [(alone, case) for case in cases[world.rank : dealt : world.size]]
    turns += [(together, case) for case in cases[dealt:]]
    with numerics(exact=False, device=world.device):
        outcomes = [each.predict(case) for each, case in console.track(turns, "Predicting", len(turns))]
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
        console.say(f"Averaging {len(job.runs)} folds.")
    for warning in job.input_warnings:
        console.warn(warning)
    if job.ensemble_warning:
        console.warn(job.ensemble_warning)
    if job.mirror and not any(run.plan.mirror_axes for run in job.runs):
        console.warn("--mirror changes nothing, because the run was trained without mirroring.")
    skipped = {case.name for case in job.cases if job.skip_existing and job.outputs.is_finished(case)}
    table = job.review_table()
    table.withdraw({case.name for case in job.cases} - skipped)
    unreviewed = skipped - table.measured().keys()
    return [case for case in job.cases if case.name not in skipped], [
        case for case in job.cases if case.name in unreviewed
    ]


def _report(job: _Job, predicted: Sequence[Outcome], reviewed: Sequence[Outcome]) -> None:
    table = job.review_table()
    warnings = table.measured() | {outcome.name: " ".join(outcome.warnings) for outcome in (*predicted, *reviewed)}
    doubtful = [case.name for case in job.cases if warnings.get(case.name)]
    for name in doubtful:
        console.warn(f"{name}: {warnings[name]}")
    table.add(outcome.review for outcome in (*predicted, *reviewed))

    written = sum(outcome.error is None for outcome in predicted)
    message = f"Wrote {counted(written, 'mask')} to {job.outputs.folder}"
    if skipped := len(job.cases) - len(predicted):
        message += f", and skipped {skipped} that {'was' if skipped == 1 else 'were'} there"
    console.say(f"{message}.")
    listed = f"the warnings on {counted(len(doubtful), 'case')}, and " if doubtful else ""
    console.say(f"{table.path.name} there has {listed}the volume of each label.")
    raise_failures(predicted)
