"""Measures what the host does in a step of a GPU run, with the tensor step left out. It needs no GPU.

python benchmarks/host.py [--steps 4000] [KEY=VALUE ...]

All else runs as it does beside a GPU: the draws, the seeds, the copies into the graph's inputs, the schedule, ignite's
events, the late readout, the vote and the logs. The launch of the graph and the copies' way to the driver are missing.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext

import medtrain
from medtrain.handlers.events import RunEvents
from medtrain.training.step import cuda, replay

WARM_UP_STEPS = 128
# As many cases and patches as ACDC's plan for five minutes has, and fully augmented.
SMALL = ["data.synthetic={cases:150,size:16}", "data.patch_size=[16,16,16]", "trainer.batch_size=22", "transforms=full"]


def leave_out_the_tensor_step():
    """It is captured as a graph that does nothing, and that nobody checks."""
    cuda.has_graphs = lambda device: True
    cuda.watching = lambda: nullcontext(cuda.Seen())
    cuda.captured = lambda function: (lambda: None, function())
    replay._TOLERANCES.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="by default, a batch of 22 generated patches")
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    leave_out_the_tensor_step()
    last, clocks = WARM_UP_STEPS + options.steps, []
    settings = ["launch.device=cpu", "launch.threads=1", "trainer.run_ahead=true", "data.on_device=true"]
    settings += ["trainer.compile=false", f"trainer.max_steps={last}", "validation.every_steps=0"]

    with tempfile.TemporaryDirectory() as folder:
        config = medtrain.load_config(overrides=[*settings, f"run.dir={folder}", *(options.overrides or SMALL)])
        with medtrain.build_engines(config) as engines:

            @engines.trainer.on(RunEvents.STEP_ENDED)
            def note(trainer):
                if trainer.state.iteration in (WARM_UP_STEPS, last):
                    clocks.append((time.perf_counter(), time.thread_time()))

            engines.run()
            assert engines.trainer.training_step.replay.is_replaying
    wall, cpu = (1000 * (end - start) / options.steps for start, end in zip(*clocks, strict=True))
    print(f"\nThe host takes {cpu:.3f} ms of CPU time for a step, and {wall:.3f} ms by the clock.")


if __name__ == "__main__":
    main()
