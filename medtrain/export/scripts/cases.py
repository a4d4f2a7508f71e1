"""Finding the cases in a folder, and writing a mask for each."""

import re
from collections import defaultdict
from pathlib import Path

from .segmenter import Segmenter
from .volumes import read_scan, write_mask

_VOLUME = re.compile(r"(?P<stem>[^.].*)\.(?:nii|hdr)(?:\.gz)?", re.IGNORECASE)
_CHANNEL = re.compile(r"(?P<case>.+)_(?P<number>0\d{3})")


def find_cases(source: str | None, channels: int) -> dict[str, list[Path]]:
    """The files of each case in a folder, or the one case in a file."""
    if source is None:
        raise SystemExit("Name a scan or a folder of scans with --dataset_dir.")
    path = Path(str(source))  # The command line turns a name such as 2024 into a number.
    cases: list[tuple[str, list[Path]]] = []
    numbered: dict[str, list[tuple[int, str, Path]]] = defaultdict(list)
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if volume := _VOLUME.fullmatch(file.name):
            if channel := _CHANNEL.fullmatch(volume["stem"]):
                numbered[channel["case"]].append((int(channel["number"]), volume["stem"], file))
            else:
                cases.append((volume["stem"], [file]))
    numbers = {name: [number for number, _, _ in group] for name, group in numbered.items()}
    # Several names that all count from _0000 have channels, even if the network takes another number of them.
    are_channels = len(numbers) > 1 and all(each == list(range(len(each))) for each in numbers.values())
    for name, group in numbered.items():
        if are_channels or numbers[name] in ([0], list(range(channels))):
            cases.append((name, [file for _, _, file in group]))
        else:
            cases += [(stem, [file]) for _, stem, file in group]
    names = [name for name, _ in cases]
    if not names:
        raise SystemExit(f"There is no .nii, .nii.gz or .hdr file at {path}. Check --dataset_dir.")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise SystemExit(f"More than one scan would be written as {', '.join(repeated)}. Rename or move one.")
    return dict(cases)


class CaseRunner:
    def __init__(self, cases: dict[str, list[Path]], segmenter: Segmenter, output_dir: str, affine: str | None) -> None:
        self._cases, self._segmenter, self._affine = cases, segmenter, affine
        self._folder = Path(str(output_dir))

    def run(self) -> None:
        """Try every case, then exit with an error that names those that failed."""
        if self._folder.resolve() in self._source_folders():
            raise SystemExit(f"Masks in {self._folder} could overwrite the scans. Choose another --output_dir.")
        self._folder.mkdir(parents=True, exist_ok=True)
        failures = []
        for name, files in self._cases.items():
            try:
                scan = read_scan(files, self._affine)
                write_mask(self._folder / f"{name}.nii.gz", self._segmenter(scan.voxels, scan.spacing), scan)
            except Exception as error:  # nibabel can fail on a damaged file in any way.
                failures.append(f"  - {name}: {error}")
        print(f"Wrote {len(self._cases) - len(failures)} mask(s) to {self._folder}.")
        if failures:
            raise SystemExit("\n".join([f"{len(failures)} of {len(self._cases)} case(s) failed:", *failures]))

    def _source_folders(self) -> set[Path]:
        """A scan that is a link lies in two."""
        files = [file for case in self._cases.values() for file in case]
        return {folder for file in files for folder in (file.parent.resolve(), file.resolve().parent)}
