"""`RUN/submitted/`: every version of each mask that has been sent to the server, and the scans that were uploaded."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from medtrain.datasets.dataset import Case
from medtrain.datasets.statistics import scan_digest
from medtrain.errors import RunFailed
from medtrain.files import atomic_write, clear_abandoned, read_json, write_json
from medtrain.imaging.formats.base import Result
from medtrain.imaging.formats.nifti import write_nifti
from medtrain.imaging.volumes import Volume
from medtrain.locks import locked
from medtrain.runtime.stored import Stored, as_json, parsed


@dataclass(frozen=True)
class Submission(Stored):
    """The JSON file of one case. Its paths start from its folder."""

    case: str
    images: tuple[str, ...]
    scan_digest: str = ""
    masks: tuple[str, ...] = ()
    """Oldest first."""


@dataclass(frozen=True)
class Submissions:
    """A mask is written before the record that lists it, so a kill can cost only one that was not yet confirmed."""

    folder: Path

    def read(self, known: Mapping[str, Case]) -> dict[str, tuple[Case, Submission]]:
        """By the cases' names of today. Each has its newest mask as its label, if it has been sent any."""
        return {case.name: (case, record) for _, case, record in self._records(known)}

    def add_scan(self, name: str, file: Path, suffix: str) -> Case:
        """It replaces an upload of that name, which must have no mask."""
        key = f"upload-{_tag(name)}"
        with self._writing():
            with file.open("rb") as source, atomic_write(self.folder / f"{key}-scan{suffix}") as stream:
                shutil.copyfileobj(source, stream)
            write_json(self.folder / f"{key}.json", as_json(Submission(name, (f"{key}-scan{suffix}",))))
        return Case(name, (self.folder / f"{key}-scan{suffix}",))

    def add_mask(self, case: Case, mask: Result, scan: Volume) -> Path:
        images = tuple(map(str, case.images))
        with self._writing():
            earlier = (
                (path, record)
                for path, found, record in self._records({case.name: case})
                if found.images == case.images
            )
            new = self.folder / f"{case.name[:50]}-{_tag(images[0])}.json", Submission(case.name, images)
            path, record = next(earlier, new)
            file = path.with_name(f"{path.stem}-mask-{len(record.masks) + 1:03d}.nii.gz")
            with atomic_write(file) as stream:
                write_nifti(stream, mask)
            digest = scan_digest(scan.voxels)
            write_json(path, as_json(replace(record, scan_digest=digest, masks=(*record.masks, file.name))))
        return file

    def _records(self, known: Mapping[str, Case]) -> Iterator[tuple[Path, Case, Submission]]:
        by_scan = {case.images[0]: case for case in known.values()}
        for path in sorted(self.folder.glob("[!.]*.json")):
            record = parsed(Submission, read_json(path), path)
            own = Case(record.case, tuple(self.folder / image for image in record.images))
            # A case can get another name when scans are added, and other paths when the dataset is moved.
            has_moved = not os.path.lexists(own.images[0])
            case = by_scan.get(own.images[0]) or (known.get(own.name, own) if has_moved else own)
            label = self.folder / record.masks[-1] if record.masks else None
            yield path, replace(case, label=label, masks=(), legend=None), record

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(exist_ok=True)
            with locked(self.folder / ".lock"):
                clear_abandoned(self.folder)
                yield
        except OSError as error:
            raise RunFailed(f"Cannot write to {self.folder}: {error.strerror}. Mend that, and send it again.") from None


def _tag(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
