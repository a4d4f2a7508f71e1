"""Cases in a tree of DICOM files from an archive. UIDs say what belongs together, and folders give the names."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts.series_names import tagged
from medtrain.errors import UserError
from medtrain.findings import Code, Findings
from medtrain.imaging.archives import is_archive
from medtrain.imaging.filenames import case_name, dicom_among, is_dicom, is_folder, is_image_file, walk_files
from medtrain.imaging.formats.dicom.headers import Header, read_header
from medtrain.imaging.formats.dicom.series import Series, group_series, only_scan, scans_among, series_at
from medtrain.imaging.masks import MaskFile
from medtrain.text import counted, some

Selectors = Mapping[str, str]
"""For each channel, a shell pattern on the modality or the description of its series."""

_MODALITIES = ("CT", "MR", "PT", "PET")
_GENERIC_FOLDER = re.compile(r"ct|mri?|pe?t|images?|dicom|dcm|scans?|series|study", re.IGNORECASE)


class DicomExport:
    def __init__(self, root: Path, findings: Findings) -> None:
        self._root, self._findings = root, findings
        headers: list[Header] = []
        self._other_images: list[Path] = []
        files = list(walk_files(root))
        dicom_files = set(dicom_among(files))
        for file in files:
            if file in dicom_files:
                with findings.collecting():
                    headers += filter(None, [read_header(file)])
            elif is_image_file(file):
                self._other_images.append(file.relative_to(root))
        self._all_series = group_series(headers)
        self.structures = list({h.sop_instance or h.path: h for h in headers if h.has_structures}.values())
        self.scans = scans_among(self._all_series, {uid for h in self.structures for uid in h.referenced_series})
        self._scan_of = {series.first.series: series for series in self.scans}
        self._scans_in: dict[str | None, list[Series]] = {}
        for series in self.scans:
            self._scans_in.setdefault(series.first.frame_of_reference, []).append(series)
        if self.scans and (others := [s.first.path for s in self._all_series if s.first.series not in self._scan_of]):
            findings.add(
                Code.FILES_LEFT_OUT,
                f"Left out as scouts, single images or images with no position: the series of {some(others, 3)}.",
            )
        self._scans_under = Counter(folder for series in self.scans for folder in self._folders_of(series))

    def labelled_cases(self, selectors: Selectors) -> tuple[list[Case], tuple[str, ...]]:
        """A case for each scan that has a SEG or an RTSTRUCT, and the names of the channels."""
        self._warn_of_other_images()
        drawn: dict[Series, list[Header]] = {}
        for header in self.structures:
            with self._findings.collecting():
                for series in self._sources_of(header):
                    drawn.setdefault(series, []).append(header)
        if not selectors:
            modalities = sorted({series.first.modality for series in drawn})
            if len(modalities) > 1:
                raise UserError(
                    f"{self._root} has structures drawn on {some(modalities)}. Choose the channels, as in "
                    f"data.series.{modalities[0]}={modalities[0]}."
                )
            selectors = {modality: modality for modality in modalities}
        if not selectors:
            return [], ()

        cases, unlabelled, first_channel = [], [], self._first_channel(selectors)
        for series, name in first_channel.items():
            # Structures may have been drawn on another scan in the same space, as on the CT of a PET.
            beside = [other for other in self._same_space(series) if other in drawn and other not in first_channel]
            headers = drawn.get(series) or [header for other in beside for header in drawn[other]]
            if not headers:
                unlabelled.append(name)
                continue
            with self._findings.collecting():
                case = self._case(name, series, selectors)
                cases.append(case.with_masks([MaskFile(header.path) for header in headers]))
        if unlabelled:
            self._findings.add(
                Code.FILES_LEFT_OUT,
                f"Left out, because no SEG or RTSTRUCT refers to them: {counted(len(unlabelled), 'scan')} "
                f"({some(unlabelled)}).",
            )
        return cases, tuple(selectors)

    def scan_cases(self, selectors: Selectors) -> list[Case]:
        """A case for each scan of the first channel; with no selectors, for each scan."""
        self._warn_of_other_images()
        if not self.scans:  # Reading it will say why it is no scan.
            return [Case(_names(self._root, [only_scan(self._root, self._all_series)])[0], (self._root,))]
        cases = []
        for series, name in self._first_channel(selectors or {"": "*"}).items():
            with self._findings.collecting():
                cases.append(self._case(name, series, selectors))
        return cases

    def _warn_of_other_images(self) -> None:
        if self._other_images:
            self._findings.add(
                Code.FILES_LEFT_OUT,
                f"{self._root} is read as a DICOM export, which leaves out {some(self._other_images, 3)}.",
                "Unpack any archive, and give scans in other formats by patterns or in a manifest.",
            )

    def _sources_of(self, structures: Header) -> list[Series]:
        """The scan that it was drawn on, or one in each frame of reference if it has several."""
        found = [self._scan_of[uid] for uid in structures.referenced_series if uid in self._scan_of]
        if not structures.referenced_series:
            found = self._scans_in.get(structures.frame_of_reference, [])
        if not found or (len(found) > 1 and not structures.referenced_series):
            raise UserError(
                f"{structures.path} does not refer to one of the series in {self._root}. Export its scan too, "
                "or remove it. If an anonymiser has changed the UIDs, pair the two in a manifest and set "
                f"data.accept=[{Code.STRUCTURE_OF_OTHER_SCAN}]."
            )
        last_first = sorted(found, key=lambda series: series.first.path, reverse=True)
        return list({series.first.frame_of_reference: series for series in last_first}.values())

    def _first_channel(self, selectors: Selectors) -> dict[Series, str]:
        """Its series and their cases' names, which do not depend on which of them have labels."""
        channel, pattern = next(iter(selectors.items()))
        found = [series for series in self.scans if series.matches(pattern)]
        if not found:
            raise _no_series(self._root, channel, pattern, self.scans)
        return dict(zip(found, _names(self._root, found), strict=True))

    def _case(self, name: str, first: Series, selectors: Selectors) -> Case:
        beside = self._same_space(first)
        others = [_choose(f"Case {name}", beside, *selector) for selector in list(selectors.items())[1:]]
        return Case(name, tuple(map(self._path_of, [first, *others])))

    def _same_space(self, series: Series) -> list[Series]:
        space = series.first.frame_of_reference
        return [other for other in self._scans_in[space] if other is not series] if space else []

    def _folders_of(self, series: Series) -> set[Path]:
        return {
            above for folder in {header.path.parent for header in series.headers} for above in (folder, *folder.parents)
        }

    def _path_of(self, series: Series) -> Path:
        folder = self._root if is_archive(self._root) else _folder_of(series)
        return folder if self._scans_under[folder] == 1 else _file_of(series)


def selectors_for(chosen: Selectors | None, channel_names: Sequence[str]) -> Selectors:
    """`data.series`, else the modalities that channels are named after."""
    if chosen:
        return {name: chosen[name] for name in channel_names} if set(chosen) == set(channel_names) else chosen
    return {name: name for name in channel_names} if all(name.upper() in _MODALITIES for name in channel_names) else {}


def choose_series(case: Case, channel_names: Sequence[str], chosen: Selectors) -> Case:
    """The case, with a file of the right series in place of each folder that holds several."""
    images = list(case.images)
    names = list(channel_names) if len(channel_names) == len(images) else list(chosen)
    for index, path in enumerate(case.images):
        scans = scans_among(series_at(path), _referenced_by(case)) if is_folder(path) else []
        channel = names[index] if index < len(names) else ""
        if not scans or (len(scans) == 1 and channel not in chosen and case.images.count(path) == 1):
            continue
        if channel in chosen or channel.upper() in _MODALITIES:
            fitting = [series for series in scans if series.matches(chosen.get(channel, channel))]
            if not fitting:
                raise _no_series(path, channel, chosen.get(channel, channel), scans)
        else:
            fitting = scans
        labelled = [series for series in fitting if series.first.series in _referenced_by(case)]
        images[index] = _file_of(only_scan(path, labelled or fitting))
    return replace(case, images=tuple(images))


def file_cases(files: Sequence[Path], selectors: Selectors | None = None) -> list[Case]:
    """A case for each series that the files belong to. A file that is broken or no image fails when it is read."""
    cases: dict[object, Case] = {}
    structures = []
    for file in files:
        if is_archive(file):
            cases |= {case: case for case in _zipped_cases(file, selectors or {})}
            continue
        header = None
        with suppress(UserError):
            header = read_header(file)
        if header and header.is_image and len(header.planes) == 1:
            cases.setdefault((file.parent, header.series), Case(series_name(file), (file,)))
        elif header and not header.is_image:
            structures.append(Case(case_name(file), (file,)))
        else:
            cases[file] = Case(case_name(file), (file,))
    return list(cases.values()) or structures


def _zipped_cases(archive: Path, selectors: Selectors) -> list[Case]:
    """Named after the zip file, because the folders in it are mostly called the same for every patient."""
    findings, cases = Findings(), []
    with findings.collecting():
        cases = DicomExport(archive, findings).scan_cases(selectors)
    if findings.refusals:  # It fails alone, when it is read.
        return [Case(archive.stem, (archive,) * max(len(selectors), 1))]
    if len(cases) == 1:
        return [replace(cases[0], name=archive.stem)]
    prefix = f"{archive.stem}_"
    return [replace(case, name=prefix + case.name.removeprefix(prefix)) for case in cases]


def series_name(path: Path) -> str:
    """The name of the case at a series' folder, or at one of its slices."""
    if is_archive(path):
        return path.stem
    folder = path if path.is_dir() else path.parent
    return next((part for part in reversed(folder.parts[1:]) if not _GENERIC_FOLDER.fullmatch(part)), folder.name)


def _referenced_by(case: Case) -> set[str]:
    files = [
        file for mask in case.mask_files for file in (walk_files(mask.path) if is_folder(mask.path) else [mask.path])
    ]
    headers = [read_header(file) for file in files if is_dicom(file)]
    return {series for header in headers if header and header.has_structures for series in header.referenced_series}


def _choose(where: str, scans: Sequence[Series], channel: str, pattern: str) -> Series:
    fitting = [series for series in scans if series.matches(pattern)]
    if len(fitting) != 1:
        raise UserError(
            f"{where} has {len(fitting)} series in its frame of reference that fit data.series.{channel}={pattern}; "
            f"it has {some(scans) or 'no other'}. Make the pattern fit one, or list the series in a manifest."
        )
    return fitting[0]


def _no_series(where: Path, channel: str, pattern: str, scans: Sequence[Series]) -> UserError:
    return UserError(
        f"{where} has no series whose modality or description fits '{pattern}'; it has {some(scans, 4) or 'none'}. "
        f"Check the path, or set data.series.{channel}."
    )


def _folder_of(series: Series) -> Path:
    return Path(os.path.commonpath({header.path.parent for header in series.headers}))


def _file_of(series: Series) -> Path:
    """A slice stands for those of its series that lie beside it."""
    is_split = len(series.placed) > 1 and len(series.first.planes) > 1
    if is_split or len({header.path.parent for header in series.placed}) > 1:
        raise UserError(f"The series of {series.first.path} lies among others. Put it in a folder of its own.")
    return series.first.path


def _names(root: Path, scans: Sequence[Series]) -> list[str]:
    """Each scan is named by as many of its folders as tell it from the others, and by its UID's hash if none does."""
    paths = [_folder_of(series).relative_to(root).parts for series in scans]
    sharing = Counter(parts[:depth] for parts in paths for depth in range(len(parts) + 1))
    names = []
    for parts in paths:
        depth = next((depth for depth in range(1, len(parts)) if sharing[parts[:depth]] == 1), len(parts))
        is_generic = not parts or _GENERIC_FOLDER.fullmatch(parts[0])
        shown = [series_name(root), *(parts[:depth] if len(scans) > 1 else ())] if is_generic else parts[:depth]
        names.append("_".join(shown))
    repeats = Counter(names)
    for index, (name, series) in enumerate(zip(names, scans, strict=True)):
        names[index] = tagged(name, series.first.series) if repeats[name] > 1 else name
    return names
