"""The GPU paths: `make test-gpu`. Those on several ranks need two GPUs."""

import nibabel as nib
import pytest
import torch
from jobs import assert_same_bits, component, history, summary, weights

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
CUDA = "launch.device=cuda"
EXACT = [CUDA, "trainer.exact=true", "model.dropout=0.1"]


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


def test_an_exact_run_resumes_to_the_same_bits(jobs):
    fault = component("handlers.fault", "Fault", action="SIGTERM", marker=jobs.folder / "struck", on_rank=0, step=5)
    jobs.train("run", *EXACT, *fault).wait(143)
    assert_same_bits(jobs.train("run", *EXACT).wait().run, jobs.train("straight", *EXACT).wait().run)


def test_a_compiled_step_gives_the_same_loss_and_bare_names(jobs):
    plain, compiled = (
        jobs.train(flag, CUDA, "trainer.precision=fp32", f"trainer.compile={flag}").wait(deadline=900).run
        for flag in ("false", "true")
    )
    assert history(compiled)[0]["loss"] == pytest.approx(history(plain)[0]["loss"], rel=1e-2)
    assert weights(compiled).keys() == weights(plain).keys()


@two_gpus
@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_exact_mode_over_nccl(jobs, launcher):
    job = jobs.train("two", *EXACT, ranks=2, launcher=launcher).wait()
    assert "(nccl)" in job.output
    assert_same_bits(job.run, jobs.train("one", *EXACT).wait().run)


@two_gpus
def test_batch_norm_and_batch_dice_over_nccl(jobs):
    settings = [CUDA, "model.norm=batch", "loss.batch=true", "trainer.batch_size=5"]
    assert "All checks passed" in jobs.train("run", *settings, command="doctor", ranks=2).wait().output


@two_gpus
@pytest.mark.parametrize(("action", "cause"), [("all_reduce", "rank 1 waits in all_reduce"), ("SIGKILL", "rank 1")])
def test_no_hang_over_nccl(jobs, action, cause):
    fault = component("handlers.fault", "Fault", action=action, marker=jobs.folder / "struck")
    job = jobs.train("run", CUDA, *fault, ranks=2).wait(1)
    assert cause in job.output.partition("medtrain: ")[2]
    job.assert_all_gone()
