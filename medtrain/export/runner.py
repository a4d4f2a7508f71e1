"""What a bundle's `inference.json` calls. It runs inside the bundle, on the code that `medtrain predict` runs.

Each module that this one imports is copied into every bundle, and its libraries become the bundle's requirements.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts import find_inputs
from medtrain.errors import MedtrainError
from medtrain.files import is_sound_archive
from medtrain.imaging.volumes import ReadOptions
from medtrain.inference.calibration import Calibration
from medtrain.inference.case_prediction import CasePredictor, Outputs, raise_failures, rows_for_review
from medtrain.inference.review import ReviewTable
from medtrain.inference.segmenter import Segmenter
from medtrain.nn.kernels.cpu import use_cpu_kernels
from medtrain.nn.kernels.gpu import use_gpu_kernels
from medtrain.nn.layout import make_channels_last
from medtrain.nn.precision import inference_dtype, numerics
from medtrain.planning.plan import Plan
from medtrain.text import counted


def find_cases(source: str | None, preprocessing: str) -> list[Case]:
    if source is None:
        raise SystemExit("Name a scan or a folder of scans with --dataset_dir.")
    plan = Plan.from_json(_read_recipe(preprocessing)["members"][0]["plan"])
    with _exiting_on_error():
        # The command line turns a name such as 2024 into a number.
        return find_inputs([Path(str(source))], plan.in_channels, plan.channel_names)


def load_segmenters(network: torch.nn.Module, weights: str, preprocessing: str, device: str) -> list[Segmenter]:
    """`network` is one network, or a `ModuleList` with one for each member of an ensemble."""
    recipe = _read_recipe(preprocessing)
    members, windows = recipe["members"], recipe["windows"]
    target = torch.device(device)
    if not is_sound_archive(Path(weights).read_bytes()):
        raise SystemExit(f"{weights} is damaged: its content does not match its checksums. Copy the bundle again.")
    network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    networks = list(network.children()) if len(members) > 1 else [network]
    segmenters = []
    for member_network, member in zip(networks, members, strict=True):
        # The layout and the kernels decide the order of a convolution's sums, and so the last bits.
        if member["channels_last"]:
            make_channels_last(member_network)
            use_fast_kernels = use_gpu_kernels if target.type == "cuda" else use_cpu_kernels
            use_fast_kernels(member_network)
        segmenter = Segmenter(
            member_network.to(target).eval(),
            Plan.from_json(member["plan"]),
            target,
            windows["overlap"],
            windows["batch"],
            autocast_dtype=inference_dtype(member["precision"], target),
            calibration=member["calibration"] and Calibration.from_json(member["calibration"]),
        )
        segmenters.append(segmenter)
    return segmenters


class CaseRunner:
    def __init__(
        self,
        cases: Sequence[Case],
        segmenters: Sequence[Segmenter],
        output_dir: str,
        affine: str | None,
        max_voxels: int,
        resample: bool,
    ) -> None:
        self._cases = cases
        self._device = segmenters[0].device
        self._labels = list(segmenters[0].plan.labels.structures)
        self._outputs = Outputs(Path(str(output_dir)).absolute(), option="--output_dir")
        self._predictor = CasePredictor(
            segmenters, ReadOptions(affine, max_voxels, resample), self._outputs, sharing=None
        )

    def run(self) -> None:
        """Try every case, then exit with an error that names those that failed."""
        with _exiting_on_error(), numerics(exact=False, device=self._device):
            self._outputs.refuse_to_overwrite(self._cases)
            self._outputs.make_folders()
            table = ReviewTable(self._outputs.folder, self._labels)
            table.withdraw({case.name for case in self._cases})
            outcomes = [self._predictor.predict(case) for case in self._cases]
            for outcome in outcomes:
                if outcome.findings.warnings:
                    print(f"warning: {outcome.name}: {' '.join(outcome.findings.warnings)}", file=sys.stderr)
            table.add(rows_for_review(outcomes))
            self._outputs.discard_notes(self._cases)
            written = sum(outcome.error is None for outcome in outcomes)
            print(f"Wrote {counted(written, 'mask')} to {self._outputs.folder}.")
            raise_failures(outcomes)


def _read_recipe(path: str) -> Any:
    return json.loads(Path(path).read_bytes())


@contextmanager
def _exiting_on_error() -> Iterator[None]:
    """MONAI would bury the message under its own tracebacks."""
    try:
        yield
    except MedtrainError as error:
        raise SystemExit(str(error)) from None
