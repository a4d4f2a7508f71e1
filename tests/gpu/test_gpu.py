"""The GPU paths on one rank: `make test-gpu`."""

import nibabel as nib
import pytest
from jobs import assert_same_bits, component, history, summary, weights

pytestmark = pytest.mark.gpu
CUDA = "launch.device=cuda"
EXACT = [CUDA, "trainer.exact=true"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_demo_learns_and_predicts_as_on_the_cpu(jobs, precision):
    settings = [CUDA, "launch.nproc=1", f"trainer.precision={precision}", "run.dir=run"]
    output = jobs.start("train", "+config=demo", *settings).wait().output
    assert summary(jobs.folder / "run")["device"] == "cuda"
    assert summary(jobs.folder / "run")["dice"]["mean"] > 0.85
    scan = output.partition("validation cases in ")[2].splitlines()[0] + "/imagesTr/organs_000.nii.gz"
    for device in ("cuda", "cpu"):
        jobs.start("predict", "run", scan, "--out", device, "--device", device, "--nproc", "1").wait()
    on_gpu, on_cpu = (nib.load(jobs.folder / device / "organs_000.nii.gz").get_fdata() for device in ("cuda", "cpu"))
    assert (on_gpu == on_cpu).mean() > 0.999


@pytest.mark.parametrize(
    "settings",
    [
        ["model.dropout=0.1", "optimizer=muon"],
        ["model.dropout=0.1", "trainer.precision=fp16"],
        ["model=dynunet", "loss=dice_focal"],
        ["model=segresnet", "loss=dice"],
        ["model=planned", "data.patch_size=[64,64,32]", "trainer.batch_size=2"],
    ],
    ids=" ".join,
)
def test_an_exact_run_resumes_to_the_same_bits(jobs, settings):
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=jobs.folder / "struck", on_rank=0, step=5)
    straight = jobs.train("straight", *EXACT, *settings)
    jobs.train("run", *EXACT, *settings, *fault).wait(143)
    assert_same_bits(jobs.train("run", *EXACT, *settings).wait().run, straight.wait().run)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(jobs, first, then):
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=jobs.folder / "struck", on_rank=0, step=5)
    straight = jobs.train("straight", "trainer.precision=fp32", f"launch.device={first}")
    jobs.train("run", "trainer.precision=fp32", f"launch.device={first}", *fault).wait(143)
    run = jobs.train("run", "trainer.precision=fp32", f"launch.device={then}").wait().run
    assert summary(run)["device"] == then
    ours, theirs = ([record["loss"] for record in history(each)] for each in (run, straight.wait().run))
    assert ours == pytest.approx(theirs, rel=2e-2)


def test_a_compiled_step_gives_the_same_loss_and_bare_names(jobs):
    plain, compiled = (
        jobs.train(flag, CUDA, "trainer.precision=fp32", f"trainer.compile={flag}").wait(deadline=900).run
        for flag in ("false", "true")
    )
    assert history(compiled)[0]["loss"] == pytest.approx(history(plain)[0]["loss"], rel=1e-2)
    assert weights(compiled).keys() == weights(plain).keys()


def test_doctor_passes_a_sound_config(jobs):
    assert "All checks passed" in jobs.train("run", CUDA, command="doctor").wait().output
