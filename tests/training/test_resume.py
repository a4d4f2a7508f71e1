"""Starting, resuming, extending and refusing, in one process."""

import shutil
import signal
from pathlib import Path

import nibabel as nib
import plugins
import pytest
import torch
from jobs import LIGHT, assert_same_bits, component, history, summary, train_here, weights

import medtrain
from medtrain.config.schema import SyntheticConfig
from medtrain.datasets.synthetic import write_dataset
from medtrain.runs.folder import RunDir
from medtrain.runs.weights import read_checkpoint, write_checkpoint
from medtrain.serving.rounds import learning_curve, train_next_round


def stopped_at(step, run, *overrides):
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=f"{run}-{step}", on_rank=0, step=step)
    with pytest.raises(medtrain.Interrupted) as stop:
        train_here(run, *overrides, *fault)
    assert stop.value.exit_code == 128 + signal.SIGTERM
    return run


@pytest.fixture
def interrupt(tmp_path):
    return lambda step, *overrides: stopped_at(step, tmp_path / "run", *overrides)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    return stopped_at(5, tmp_path_factory.mktemp("stopped") / "run")


@pytest.fixture
def stopped_run(stopped_once, tmp_path):
    """What `interrupt(5)` would leave."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def newest(run):
    return max((run / "checkpoints").glob("step-*.pt"))


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.precision=fp16", "trainer.batch_size=1"],
        ["optimizer.lr=0", "validation.every_steps=2", "validation.patience=4"],
        [*component("scheduler", "torch.optim.lr_scheduler.OneCycleLR", max_lr=0.01), "optimizer=sgd"],
        [*component("scheduler", "torch.optim.lr_scheduler.MultiStepLR", milestones="[3,8]")],
        [
            *component("scheduler", "torch.optim.lr_scheduler.ReduceLROnPlateau", patience=1, threshold=0.9),
            "validation.every_steps=2",
        ],
    ],
    ids=["loss-scaler", "patience", "one-cycle", "multi-step", "plateau"],
)
def test_everything_carries_over(train, interrupt, settings):
    settings = [*LIGHT, *settings]
    straight = train(*settings, name="straight")
    interrupt(5, *settings)
    resumed = train(*settings)
    assert_same_bits(resumed, straight)
    assert [row["lr"] for row in history(resumed)] == [row["lr"] for row in history(straight)]
    for key in ("progress", "scaler", "step"):
        assert read_checkpoint(newest(resumed))[key] == read_checkpoint(newest(straight))[key]


def test_a_handler_attached_from_python_keeps_its_state(train, tmp_path):
    def run(*extra):
        config = medtrain.load_config("smoke", [f"run.dir={tmp_path / 'api'}", "launch.device=cpu", "launch.threads=1"])
        with medtrain.build_engines(config) as engines:
            engines.attach("tally", plugins.Tally())
            for handler in extra:
                handler.attach(engines.trainer)
            return engines.run()

    with pytest.raises(medtrain.Interrupted, match="saved at step 5"):
        run(plugins.Fault("SIGUSR1", tmp_path / "struck", on_rank=0, step=5))
    assert_same_bits(run()["run_dir"], train(*component("handlers.tally", "Tally")))


def test_handlers_that_load_first_weights_or_draw_random_numbers(train, interrupt, smoke_run):
    settings = [
        *component("handlers.first", "monai.handlers.CheckpointLoader", load_path=smoke_run / "model.pt"),
        *["handlers.first.load_dict={net:'@network'}", "data.workers=1", "validation.every_steps=6"],
        *component("handlers.jitter", "Jitter"),
    ]
    interrupt(6, *settings)
    assert_same_bits(train(*settings), train(*settings, "data.workers=0", name="straight"))


def test_a_signal_at_the_last_step_leaves_only_the_scoring(train, interrupt, smoke_run):
    assert summary(interrupt(12))["status"] == "interrupted"
    assert_same_bits(train(), smoke_run)


def test_resuming_spends_no_time_on_turning_tensors_into_text(train, stopped_run, monkeypatch):
    printed = []
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda tensor: printed.append(tensor.shape) or "tensor")
    train()
    assert printed == []


def test_a_finished_run_is_reported_and_left_alone(train, finished_run, capsys):
    run = finished_run
    files = [path for path in run.rglob("*") if path.is_file() and path.suffix != ".log" and path.name != ".lock"]
    before = [path.stat().st_mtime_ns for path in files]
    train()
    assert "already finished" in capsys.readouterr().out
    assert [path.stat().st_mtime_ns for path in files] == before


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optimizer.lr=0.1", "optimizer.lr: 0.008 in the run, 0.1 now"),
        ("seed=3", "seed: 0 in the run, 3 now"),
        ("trainer.batch_size=2", "trainer.batch_size: 4 in the run, 2 now"),
        ("trainer.max_steps=8", "trainer.max_steps: 12 in the run, 8 now"),
        ("data.spacing=[2,2,2]", "data.spacing"),
        ("trainer.init_from=/other.pt", "trainer.init_from: unset in the run"),
        ("data.fold=1", "validation case"),
    ],
)
def test_a_change_that_alters_the_result_is_refused(train, stopped_run, change, shown):
    before = {path: path.read_bytes() for path in stopped_run.rglob("*") if path.is_file()}
    with pytest.raises(medtrain.UserError, match=shown):
        train(change)
    assert {path: path.read_bytes() for path in before} == before


def test_run_and_data_may_move_but_the_data_may_not_change(train, interrupt, tmp_path):
    write_dataset(tmp_path / "here", SyntheticConfig(cases=5, size=16))
    straight = train(f"data.root={tmp_path / 'here'}", name="straight")
    interrupt(5, f"data.root={tmp_path / 'here'}").rename(tmp_path / "moved")
    root = (tmp_path / "here").rename(tmp_path / "there")
    scan = min((root / "imagesTr").iterdir())
    original, image = scan.read_bytes(), nib.load(scan)
    nib.save(nib.Nifti1Image(image.get_fdata() + 1, image.affine), scan)
    with pytest.raises(medtrain.UserError, match=scan.name.split(".")[0]):
        train(f"data.root={root}", name="moved")
    scan.write_bytes(original)
    harmless = ["logging.every_steps=3", "checkpoint.every=1m", "validation.every_steps=4"]
    assert_same_bits(train(f"data.root={root}", *harmless, name="moved"), straight)


def test_raising_max_steps_extends_the_run(train, capsys):
    settings = [*LIGHT, "scheduler=constant"]
    train(*settings)
    extended = train(*settings, "trainer.max_steps=18")
    assert "Extending the run from 12 to 18 steps. The schedule" in capsys.readouterr().out
    assert_same_bits(extended, train(*settings, "trainer.max_steps=18", name="straight"))
    assert [row["step"] for row in history(extended)] == list(range(1, 19))


def test_a_half_extended_run_does_not_pass_for_finished(train, finished_run, tmp_path):
    earlier = weights(run := finished_run)
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=tmp_path / "struck", on_rank=0, step=14)
    with pytest.raises(medtrain.Interrupted):
        train("trainer.max_steps=18", *fault)
    with pytest.raises(medtrain.UserError, match="has not finished"):
        medtrain.predict(run, [], tmp_path / "masks")
    torch.testing.assert_close(torch.load(run / "model-step-12.pt"), earlier, rtol=0, atol=0)


def test_an_extension_lays_the_schedule_out_anew(train, finished_run):
    rates = [row["lr"] for row in history(train("trainer.max_steps=18"))]
    assert rates[12:] == [row["lr"] for row in history(train("trainer.max_steps=18", name="straight"))][12:]
    assert rates[12] > rates[11]


def flip_a_weight_bit(path):
    raw = bytearray(path.read_bytes())
    weight = max(torch.load(path, weights_only=True)["network"].values(), key=torch.numel)
    raw[raw.index(weight.numpy().tobytes()) + 40] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize(
    "damage",
    [flip_a_weight_bit, lambda path: path.write_bytes(path.read_bytes()[:5000]), lambda path: path.write_text("")],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, interrupt, smoke_run, capsys, damage):
    damage(newest(interrupt(9, "checkpoint.every_steps=4")))
    resumed = train()
    output = capsys.readouterr().out
    assert "step-00000009.pt is damaged" in output
    assert "Resuming from step 8" in output
    assert_same_bits(resumed, smoke_run)
    assert [row["step"] for row in history(resumed)] == list(range(1, 13))


def test_nothing_is_overwritten_without_a_sound_checkpoint(train, stopped_run, smoke_run, tmp_path):
    newest(stopped_run).write_text("")
    with pytest.raises(medtrain.UserError, match="Every checkpoint"):
        train()
    shutil.copytree(smoke_run, tmp_path / "tidied", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(medtrain.UserError, match="trained model but no checkpoint"):
        train(name="tidied")
    (tmp_path / "config.yaml").write_text("mine: true")
    with pytest.raises(medtrain.UserError, match=r"would overwrite its config\.yaml"):
        train(name=".")


def test_a_new_start_does_not_inherit_the_best_weights_of_one_that_left_no_checkpoint(interrupt):
    run = interrupt(5, "validation.every_steps=2")
    for checkpoint in run.glob("checkpoints/step-*.pt"):
        checkpoint.unlink()
    assert (run / "checkpoints" / "best.pt").exists()
    interrupt(1, "seed=7")
    assert not (run / "checkpoints" / "best.pt").exists()


def test_a_checkpoint_of_a_later_format_is_refused_and_kept(train, stopped_run):
    path = newest(stopped_run)
    torch.save(torch.load(path, weights_only=True) | {"format": 2}, path)
    with pytest.raises(medtrain.UserError, match="Upgrade medtrain"):
        train()
    assert path.exists()


def test_checkpoints_are_written_by_time_and_pruned(train):
    run = train("checkpoint.every=0.01s", "checkpoint.keep=3", *component("handlers.pace", "Pace", seconds=0.02))
    assert [path.stem for path in sorted((run / "checkpoints").iterdir())] == [
        "best",
        *(f"step-{step:08d}" for step in (10, 11, 12)),
    ]


def test_a_setting_added_since_the_checkpoint_does_not_block_it(train, stopped_run):
    path = newest(stopped_run)
    stored = read_checkpoint(path)
    del stored["settings"]["trainer.accumulation"]
    write_checkpoint(path, stored)
    with pytest.raises(medtrain.UserError, match=r"trainer\.accumulation"):
        train("trainer.accumulation=2")
    assert summary(train())["step"] == 12


def test_init_from_reports_what_it_did_not_load(train, smoke_run, tmp_path, capsys):
    source = weights(smoke_run)
    torch.save({f"_orig_mod.module.{name}": tensor for name, tensor in source.items()}, tmp_path / "wrapped.pt")
    run = train(f"trainer.init_from={tmp_path / 'wrapped.pt'}", "optimizer.lr=0", "data.synthetic.classes=3")
    output, started = capsys.readouterr().out, weights(run)
    misfits = [name for name in source if source[name].shape != started[name].shape]
    assert 0 < len(misfits) < len(source)
    for name in source:
        assert f"not loaded: {name}: shape" in output if name in misfits else torch.equal(source[name], started[name])
    with pytest.raises(medtrain.UserError, match="No tensor"):
        train(f"trainer.init_from={smoke_run}", "model=segresnet", name="other")


@pytest.mark.parametrize(
    ("name", "logged"),
    [("format-1", range(1, 31)), ("format-2", range(25, 151, 25)), ("format-3", range(25, 151, 25))],
)
def test_a_stored_run_folder_resumes_and_predicts(tmp_path, name, logged):
    """`tests/stored` is what each format looks like. A released one must never be made again."""
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "stored")
    run, data = stored / "run", stored / "data"
    expected = weights(run)
    medtrain.predict(run, [data / "imagesTr"], tmp_path / "masks")
    for mask in (stored / "masks").iterdir():
        made, kept = (nib.load(path).get_fdata() for path in (tmp_path / "masks" / mask.name, mask))
        assert kept.any()
        assert (made == kept).mean() > 0.999

    def resume():
        return medtrain.train(medtrain.load_config(run / "config.yaml", [f"run.dir={run}", f"data.root={data}"]))

    dice = summary(run)["dice"]
    assert resume()["dice"] == dice

    def last_steps_again(keeps_momentum):
        for path in (newest(run), run / "model.pt", run / "summary.json"):
            path.unlink()
        checkpoint = read_checkpoint(newest(run))
        if not keeps_momentum:
            checkpoint["optimizer"]["state"] = {}
            write_checkpoint(newest(run), checkpoint)
        assert resume()["dice"]["mean"] == pytest.approx(dice["mean"], abs=0.1)
        return moved(checkpoint["network"], weights(run)), moved(checkpoint["network"], expected)

    def moved(start, end):
        return torch.cat([(end[name] - start[name]).flatten() for name in end if end[name].ndim == 5])

    # The last steps have today's patches. From the stored optimiser and schedule, they go as far as the release's did.
    ours, theirs = last_steps_again(keeps_momentum=True)
    assert 0.7 < ours.norm() / theirs.norm() < 1.4
    assert [row["step"] for row in history(run)] == list(logged)
    # The patches decide much of the direction, so it is judged against the same patches with no stored momentum.
    control, _ = last_steps_again(keeps_momentum=False)
    assert torch.cosine_similarity(ours, theirs, dim=0) > torch.cosine_similarity(control, theirs, dim=0) + 0.1


def test_a_stored_run_keeps_its_pseudo_labels_and_its_submitted_mask(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/format-3", tmp_path / "stored")
    run, data = stored / "run", f"data.root={stored / 'data'}"
    for path in (newest(run), run / "model.pt", run / "summary.json"):
        path.unlink()
    with medtrain.build_engines(medtrain.load_config(run / "config.yaml", [f"run.dir={run}", data])) as engines:
        engines.run()
        sampler = engines.trainer.data_loader.sampler
        assert {sampler.names[index] for index in sampler.pseudo_labelled} == {f"organs_00{n}" for n in (5, 6, 8, 9)}
    train_next_round(run, [data, "trainer.max_steps=2"])
    assert [each["training_cases"] for each in learning_curve(RunDir(run))] == [4, 5]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_job_that_is_requeued_after_an_upgrade_finds_its_run(tmp_path, monkeypatch, name):
    stored = Path(__file__).parents[1] / "stored" / name
    run = shutil.copytree(stored / "run", tmp_path / "runs" / "slurm-7-abcdef")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("medtrain.training.run.restartable_job_name", lambda: "slurm-7")
    result = medtrain.train(medtrain.load_config(run / "config.yaml", [f"data.root={stored / 'data'}"]))
    assert result["run_dir"] == str(run)
