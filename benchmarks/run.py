"""Runs medtrain and stock MONAI scripts in turn, and prints ratios with their spread.

python benchmarks/run.py [BENCHMARK ...] --data FOLDER [--device cuda]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

HERE = Path(__file__).resolve().parent
SMALL = ["+config=demo", "model=planned", "validation.every_steps=0"]
# Validation is no part of these timings, so it gets one case and the fewest windows.
UNET128 = ["+config=unet128", "data.folds=20", "validation.overlap=0"]
LARGEST = [
    *("data.synthetic={cases:6,size:160,channels:1}", "data.patch_size=[128,128,128]", "transforms=full"),
    *("trainer.batch_size=2", "trainer.max_steps=150", "validation.every_steps=0", "model=planned"),
]
# As in the stock script, the imports are not timed.
TIMED_PREDICT = """
import sys, time
from medtrain import predict
started = time.perf_counter()
predict(*sys.argv[1:])
print(time.perf_counter() - started)
"""


@dataclass(frozen=True)
class Scale:
    """What runs on one kind of device, and for how long."""

    benchmarks: tuple[str, ...]
    untimed_steps: int
    unet128_steps: int
    stock_seconds: tuple[int, ...]


SCALES = {
    "cpu": Scale(
        benchmarks=("unet128", "overhead", "guards", "scaling", "exact", "predict", "dice"),
        untimed_steps=1,
        unet128_steps=4,
        stock_seconds=(15, 30, 60, 120, 200, 300),
    ),
    "cuda": Scale(
        benchmarks=("unet128", "planned", "predict", "dice"),
        untimed_steps=10,
        unet128_steps=40,
        stock_seconds=(5, 10, 20, 30),
    ),
}


class Bench:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.numbers = options, Path(scratch), count()
        self.scale, self.on_gpu = SCALES[options.device], options.device == "cuda"

    def python(self, *arguments):
        one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment = os.environ | {"PYTHONPATH": str(HERE), "CUDA_VISIBLE_DEVICES": one_gpu if self.on_gpu else ""}
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    def stock(self, *arguments):
        return json.loads(self.python(HERE / "stock.py", *arguments).splitlines()[-1])

    def train(self, *settings):
        run = self.scratch / f"run-{next(self.numbers)}"
        self.python("-m", "medtrain", "train", f"run.dir={run}", f"launch.device={self.options.device}", *settings)
        return run

    def speed(self, *settings):
        """Patches per second, once the run has warmed up."""
        records = map(json.loads, (self.train(*settings) / "logs" / "metrics.jsonl").read_text().splitlines())
        speeds = [each["patches_per_second"] for each in records if "loss" in each]
        return statistics.harmonic_mean(speeds[self.scale.untimed_steps :])

    def probe(self, name, *settings):
        run = self.train(
            *settings, f"handlers.probe._target_=probes.{name}", "handlers.probe.path=${run.dir}/probe.json"
        )
        return json.loads((run / "probe.json").read_text())

    def in_turn(self, first, second):
        return [(first(), second()) for _ in range(self.options.rounds)]

    def unet128(self):
        from medtrain import load_config
        from medtrain.datasets.synthetic import ensure_dataset
        from medtrain.nn.precision import cpu_has_bfloat16
        from medtrain.patches.cache import cache_root

        precisions = ["bf16"] if self.on_gpu else ["fp32", "bf16"] if cpu_has_bfloat16() else ["fp32"]
        data, steps = load_config("unet128").data, self.scale.unet128_steps
        root = ensure_dataset(cache_root(data), data.synthetic)
        rounds = [
            {
                precision: self.speed(*UNET128, f"trainer.max_steps={steps}", f"trainer.precision={precision}")
                for precision in precisions
            }
            | {"stock": self.stock("unet128", root, steps, self.scale.untimed_steps)}
            for _ in range(self.options.rounds)
        ]
        for precision in precisions:
            pairs = [(each[precision], each["stock"]) for each in rounds]
            show_pairs(f"unet128, medtrain {precision} / stock", "patches/s", pairs)

    def planned(self):
        """The largest recipe, fully augmented, beside the same step on a batch that is already on the GPU."""
        for title, settings in [("tuned", []), ("torch's layers", ["trainer.channels_last=false"])]:
            print(f"largest recipe, {title}:", self.probe("FedAndBare", *LARGEST, *settings), flush=True)

    def overhead(self):
        large = [*UNET128, "~metrics.accuracy", "trainer.max_steps=21"]
        for title, settings in [("unet128", large), ("demo", [*SMALL, "trainer.max_steps=100"])]:
            show(f"{title} step, medtrain / bare loop", self.probe("BareLoop", *settings))

    def guards(self):
        shares = self.probe("Guards", *UNET128, "trainer.max_steps=5", "launch.nproc=2")
        parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
        print(f"guards, of a unet128 step on two ranks: {sum(shares.values()):.2%} ({parts})", flush=True)

    def scaling(self):
        settings = [*UNET128, "trainer.max_steps=4", "launch.threads=1"]
        two, one = (lambda: self.speed(*settings, "launch.nproc=2")), (lambda: self.speed(*settings))
        show_pairs("unet128, two ranks / one", "patches/s", self.in_turn(two, one))

    def exact(self):
        settings = [*SMALL, "trainer.max_steps=30", "trainer.batch_size=4", "launch.nproc=2"]
        plain, exact = (lambda: self.speed(*settings)), (lambda: self.speed(*settings, "trainer.exact=true"))
        show_pairs("demo speed on two ranks, default / exact", "patches/s", self.in_turn(plain, exact))

    def predict(self):
        patients = sorted((self.options.data / "ms-lesions").glob("patient*"))
        files = [[patient / f"{part}.nii.gz" for part in ("FLAIR", "T1", "GOLD_STANDARD")] for patient in patients]
        rows = [",".join(map(str, [patient.name, *each])) for patient, each in zip(patients, files, strict=True)]
        (self.scratch / "all.csv").write_text("\n".join(["case,image_flair,image_t1,label", *rows]))
        (self.scratch / "one.csv").write_text("\n".join(["case,image_flair,image_t1,label", rows[0]]))
        network = ["model=unet", "model.channels=[16,32,64,128,256]", "model.strides=[2,2,2,2]"]
        quick = ["data.patch_size=[96,96,96]", "trainer.max_steps=2"]
        run, masks = self.train(f"data.root={self.scratch / 'all.csv'}", *network, *quick), self.scratch / "masks"

        def ours():
            return float(
                self.python("-c", TIMED_PREDICT, run, self.scratch / "one.csv", masks / "ours").splitlines()[-1]
            )

        def theirs():
            return self.stock("predict", run, masks, *files[0][:2])

        show_pairs("MS prediction time, stock / medtrain", "s", self.in_turn(theirs, ours))

    def dice(self):
        """The stock script's side. quality.py has medtrain's."""
        root, split = self.options.data / "Task04_Hippocampus", self.options.data / "hippocampus_split.json"
        stock = self.stock("hippocampus", root, split, *self.scale.stock_seconds)
        print("stock:", ", ".join(f"{point['dice']:.4f} after {point['seconds']:.0f} s" for point in stock), flush=True)


def show_pairs(title, unit, pairs):
    first, second = (statistics.median(side) for side in zip(*pairs, strict=True))
    show(title, [above / below for above, below in pairs], f"{first:.2f} against {second:.2f} {unit}")


def show(title, ratios, detail=""):
    # With many values, the extremes only show the machine's worst moment.
    low, *_, high = statistics.quantiles(ratios) if len(ratios) > 5 else (min(ratios), max(ratios))
    spread = f"{'quartiles' if len(ratios) > 5 else 'range'} {low:.3f} to {high:.3f}, n={len(ratios)}"
    print(f"{title}: {statistics.median(ratios):.3f}× ({spread}) {detail}", flush=True)


if __name__ == "__main__":
    choices = "; ".join(f"for {device}, any of {', '.join(scale.benchmarks)}" for device, scale in SCALES.items())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="*", help=f"{choices}; default: all")
    parser.add_argument("--device", choices=SCALES, default="cpu")
    parser.add_argument("--data", type=Path, help="the folder of real scans that predict and dice need")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs per ratio")
    arguments = parser.parse_args()
    names = SCALES[arguments.device].benchmarks
    if unknown := set(arguments.benchmarks) - set(names):
        parser.error(f"there is no benchmark {', '.join(unknown)} for {arguments.device}")
    arguments.data = arguments.data and arguments.data.resolve()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.benchmarks or names:
            if name in ("predict", "dice") and not arguments.data:
                print(f"{name}: skipped, because it needs --data")
            else:
                getattr(Bench(arguments, tempfile.mkdtemp(dir=folder)), name)()
