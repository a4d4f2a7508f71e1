import os
import re
import shutil
import signal
import zipfile
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import replaying
import torch
from jobs import ON_ONE_THREAD, assert_same_bits, component, history, summary, train_here
from labelling import VALUES, write_project

import medtrain
from medtrain.datasets.splits.history import read_history, trained_on
from medtrain.datasets.splits.trained_on import of_sources
from medtrain.export.exporting import export
from medtrain.handlers.events import RunEvents
from medtrain.methods.paragraph import methods_of
from medtrain.runs.folder import RunDir
from medtrain.runs.weights import read_checkpoint
from medtrain.training.step.replay import Replay
from medtrain.training.unlabelled.pseudo_labels import PseudoLabeller
from medtrain.training.unlabelled.self_training import SelfTraining

STEPS, FIRST_RENEWAL = 40, 16
POOL = {f"organs_00{number}" for number in range(4, 10)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Besides the pool, it has a test scan, another scan of a validation subject, and a copy of a validation scan."""
    folder = tmp_path_factory.mktemp("project")
    root = write_project(folder, cases=12)
    (root / "imagesTs").mkdir()
    (root / "imagesTr/organs_010.nii.gz").rename(root / "imagesTs/organs_010.nii.gz")
    shutil.copy(root / "imagesTr/organs_003.nii.gz", root / "imagesTr/renamed.nii.gz")
    (folder / "subjects.csv").write_text(
        "case,subject\n" + "".join(f"organs_{n:03d},s{n % 8 if n == 11 else n}\n" for n in range(12))
    )
    (folder / "split.json").write_text('[{"train": ["organs_000", "organs_001", "organs_002"], "val": ["organs_003"]}]')
    return folder


def settings(project, root=None):
    return [
        f"data.root={root or project / 'data'}",
        f"data.split={project / 'split.json'}",
        f"data.subjects={project / 'subjects.csv'}",
        f"data.labels={{liver:{VALUES[1]},kidney:{VALUES[2]}}}",
        "data.unlabelled_share=0.5",
        "data.teacher_dice=0.5",
        f"trainer.max_steps={STEPS}",
        "transforms=none",
        "optimizer.lr=0.03",
        "validation.every_steps=0",
    ]


def interrupted(run, step, *overrides):
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=f"{run}-{step}", on_rank=0, step=step)
    with pytest.raises(medtrain.Interrupted):
        train_here(run, *overrides, *fault)
    return read_checkpoint(RunDir(run).checkpoint(step))["self_training"]


@pytest.fixture(scope="module")
def recorded(project):
    """A run, and its batches."""
    files = sorted((project / "data").rglob("*"))
    recorder = component("handlers.record", "Recorder", folder=project)
    run = train_here(project / "run", *settings(project), *recorder)
    assert sorted((project / "data").rglob("*")) == files
    return run, torch.load(project / "rank-0.pt", weights_only=False)["steps"]


def test_half_of_the_later_patches_have_pseudo_labels_and_none_is_held_out(recorded):
    run, batches = recorded
    assert [sum(batch["is_pseudo_label"]) for batch in batches] == [0] * FIRST_RENEWAL + [2] * (STEPS - FIRST_RENEWAL)
    rows = [
        row for batch in batches for row in zip(batch["case"], batch["is_pseudo_label"], batch["label"], strict=True)
    ]
    assert {name for name, is_pseudo, _ in rows if not is_pseudo} == {"organs_000", "organs_001", "organs_002"}
    learned = {name for name, is_pseudo, _ in rows if is_pseudo}
    assert learned <= POOL and summary(run)["unlabelled_scans"] == len(learned) >= 4
    assert {value for _, is_pseudo, label in rows if is_pseudo for value in label.unique().tolist()} == {0, 1, 2}
    assert f"learned from {len(learned)} unlabelled scans" in methods_of(RunDir(run)).text


def test_a_scan_that_has_been_learned_from_is_no_test_once_it_gets_a_mask(project, recorded, tmp_path):
    run, _ = recorded
    scans = [project / "data/imagesTr/organs_004.nii.gz", project / "data/imagesTs/organs_010.nii.gz"]
    medtrain.predict(run, scans, tmp_path / "masks")
    scores = medtrain.evaluate(tmp_path / "masks", project / "withheld", only_predicted=True, names=run)
    assert (scores["cases"], list(scores["cases_leaked"])) == (1, ["organs_004"])


def test_a_runs_unlabelled_scans_are_no_source_of_its_own_weights_but_of_a_later_runs(recorded, tmp_path):
    run, _ = recorded
    assert read_history(str(run), None).inherited == ()
    assert [each.is_unlabelled for each in read_history(None, str(run)).inherited] == [True, False]
    sets = trained_on(RunDir(run))
    assert of_sources([*sets, *sets]) == sets
    export(run, tmp_path / "model.zip", "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        texts = [archive.read(name).decode() for name in archive.namelist() if name.endswith((".md", ".json"))]
    assert not [text for text in texts if "another model" in text or "organs_0" in text]


def test_training_metrics_leave_out_pseudo_labels(project, train):
    # The only patch of every second later step has a pseudo-label.
    metric = component("metrics.overlap", "monai.metrics.DiceMetric", stage="training")
    run = train(*settings(project), *metric, "trainer.batch_size=1", "logging.every_steps=1")
    unscored = [row["step"] for row in history(run) if row["overlap"] is None or np.isnan(row["overlap"])]
    assert unscored and min(unscored) > FIRST_RENEWAL and all(step % 2 == 0 for step in unscored)


def test_the_same_bits_on_two_ranks_with_workers_and_after_a_signal_in_a_renewal(project, train, jobs, tmp_path):
    exact = [*settings(project), "trainer.exact=true"]
    assert interrupted(tmp_path / "run", FIRST_RENEWAL, *exact)["renewed_at"] == 0
    # And once more, as the resumed run takes that renewal up.
    config = medtrain.load_config("smoke", [f"run.dir={tmp_path / 'run'}", *ON_ONE_THREAD, *exact])
    with (
        pytest.raises(medtrain.Interrupted, match=f"at step {FIRST_RENEWAL}"),
        medtrain.build_engines(config) as engines,
    ):
        engines.trainer.add_event_handler(RunEvents.RUN_OPENED, lambda: os.kill(os.getpid(), signal.SIGTERM))
        engines.run()
    assert interrupted(tmp_path / "run", FIRST_RENEWAL + 2, *exact)["masks"]
    jobs.train("run", *exact, "data.workers=1", "data.on_device=false", ranks=2).wait()
    assert_same_bits(tmp_path / "run", train(*exact, name="straight"))


def test_a_replayed_step_gets_the_new_pseudo_labels(project, train, monkeypatch):
    default = [*settings(project), "optimizer=muon", "optimizer.lr=0.03", "trainer.run_ahead=true"]
    eager, replayed, call = train(*default, name="eager"), [], Replay.__call__
    replaying.install(monkeypatch.setattr)
    monkeypatch.setattr(
        Replay, "__call__", lambda self, *given: replayed.append(self.is_replaying) or call(self, *given)
    )
    assert_same_bits(train(*default), eager)
    assert replayed[-1] and summary(eager)["unlabelled_scans"]


def test_scans_may_go_and_change_before_a_resume(project, train, tmp_path):
    root = shutil.copytree(project / "data", tmp_path / "data")
    gone, changed, *_ = interrupted(tmp_path / "run", FIRST_RENEWAL + 1, *settings(project, root))["masks"]
    (root / f"imagesTr/{gone}.nii.gz").replace(root / f"imagesTr/{changed}.nii.gz")
    masks = interrupted(tmp_path / "run", FIRST_RENEWAL + 2, *settings(project, root))["masks"]
    assert masks and not {gone, changed} & masks.keys()
    for name in POOL - {gone}:
        (root / f"imagesTr/{name}.nii.gz").unlink()
    assert summary(train(*settings(project, root)))["step"] == STEPS


def test_a_scan_that_the_teacher_has_no_memory_for_is_passed_over(project, tmp_path, monkeypatch, capsys):
    config = medtrain.load_config("smoke", [f"run.dir={tmp_path / 'run'}", *ON_ONE_THREAD, *settings(project)])
    with medtrain.build_engines(config) as engines:
        sampler, label = engines.trainer.data_loader.sampler, PseudoLabeller.__call__
        large = sampler.cases[-sampler.unlabelled].image

        def short_of_memory(self, segmenter, image, offsets):
            if np.array_equal(image, large):
                torch.empty(2**50)
            return label(self, segmenter, image, offsets)

        monkeypatch.setattr(PseudoLabeller, "__call__", short_of_memory)
        assert engines.run()["unlabelled_scans"] >= 3
        name = sampler.names[-sampler.unlabelled]
        assert name not in engines.trainer.train_state.progress.unlabelled_scans
    assert re.search(rf"{name}.*passed over.*allocate memory", " ".join(capsys.readouterr().out.split()))


def test_a_budget_keeps_time_for_the_teacher(project, train, monkeypatch):
    asked, seconds_ahead = [], SelfTraining.seconds_ahead
    monkeypatch.setattr(SelfTraining, "seconds_ahead", lambda *given: asked.append(seconds_ahead(*given)) or asked[-1])
    run = train(*(each for each in settings(project) if "max_steps" not in each), "trainer.budget=3s")
    assert asked[0] > 0 and summary(run)["seconds"]["pseudo-labels"] > 0


def test_scans_far_larger_than_the_labelled_ones_are_left_to_a_run_that_has_the_time(project, tmp_path):
    root = shutil.copytree(project / "data", tmp_path / "data")
    for path in (root / f"imagesTr/{name}.nii.gz" for name in POOL):
        scan = nib.load(path)
        nib.save(nib.Nifti1Image(np.tile(np.asarray(scan.dataobj), (4, 4, 4)), scan.affine), path)
    config = medtrain.load_config("smoke", [f"run.dir={tmp_path / 'run'}", *ON_ONE_THREAD, *settings(project, root)])
    with medtrain.build_engines(config) as engines:
        assert engines.trainer.train_state.self_training.names == []


def test_an_unsure_teacher_changes_nothing_and_is_asked_half_as_often(project, train, capsys):
    default = [each for each in settings(project) if "teacher_dice" not in each]
    run = train(*default)
    assert re.findall(r"Step (\d+): no pseudo-labels", capsys.readouterr().out) == ["16", "24", "32"]
    assert summary(run)["unlabelled_scans"] == 0 and summary(run)["dice"]["mean"] > 0.5
    assert_same_bits(run, train(*default, "data.unlabelled_share=0", name="alone"))
    assert not any(each.is_unlabelled for each in trained_on(RunDir(run)))


def test_with_a_share_of_zero_only_the_labelled_cases_train(project):
    config = medtrain.load_config("smoke", settings(project))
    config = replace(config, data=replace(config.data, unlabelled_share=0.0)).in_folder(str(project / "alone"))
    with medtrain.build_engines(config) as engines:
        assert list(engines.trainer.data_loader.sampler.names) == ["organs_000", "organs_001", "organs_002"]
