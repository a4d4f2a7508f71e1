"""The cases of a dataset that are unlike the rest, and the profile of those that are not."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from medtrain.datasets.dataset import CaseStats, Dataset
from medtrain.imaging.labels import LabelSet
from medtrain.screening.comparison import Oddity, geometry_oddities, intensity_oddities, structure_oddities
from medtrain.screening.label_values import renumbered_structures, scans_as_masks, swapped_structures
from medtrain.screening.measures import ScanMeasures, structures_of_case
from medtrain.screening.profile import Profile, is_rare, number
from medtrain.text import counted, some

OTHERS = "the other cases"
FEWEST_TO_COMPARE = 3
RESCALED_FACTOR = 8
MOST_NAMED = 20


def with_odd_cases_named(dataset: Dataset) -> Dataset:
    """They are warnings and not faults, since only the user can know that an unusual case is right."""
    cases, labels = dataset.stats, dataset.labels
    scans = scans_as_masks(cases)
    plain = {name: case for name, case in cases.items() if name not in scans}
    partly_drawn = {name for name, case in dataset.cases.items() if case.unknown}
    sentences = {name: [text] for name, text in scans.items()}
    for name, oddities in _odd_cases(plain, dataset.channel_names, labels).items():
        if texts := [each.text for each in oddities if not (each.kind == "missing" and name in partly_drawn)]:
            sentences[name] = texts
    for name, text in swapped_structures(plain, labels).items():
        sentences.setdefault(name, []).append(text)

    names = sorted(sentences)
    warnings = [f"Case {name} is unlike the rest. {' '.join(sentences[name])}" for name in names[:MOST_NAMED]]
    if more := names[MOST_NAMED:]:
        warnings.append(f"Also unlike the rest: {some(more, 100)}.")
    if not partly_drawn:
        warnings += renumbered_structures(plain, labels)
    warnings += _channel_warnings(plain, dataset.channel_names)
    return replace(dataset, warnings=(*dataset.warnings, *warnings))


def training_profile(cases: Sequence[CaseStats], channel_names: Sequence[str], labels: LabelSet) -> Profile:
    """Without the odd cases, one of which would make the same mistake look usual in every later scan."""
    numbered = {str(index): case for index, case in enumerate(cases)}
    odd = _odd_cases(numbered, channel_names, labels)
    # A case that lacks a structure, such as a healthy one, shows that this can be.
    left_out = {name for name, oddities in odd.items() if any(oddity.kind != "missing" for oddity in oddities)}
    usual = [case for name, case in numbered.items() if name not in left_out] or cases
    masks = [structures_of_case(case, labels) for case in usual]
    return Profile.of([ScanMeasures.of_case(case) for case in usual], masks)


def _odd_cases(
    cases: Mapping[str, CaseStats], channel_names: Sequence[str], labels: LabelSet
) -> dict[str, list[Oddity]]:
    if len(cases) < FEWEST_TO_COMPARE:
        return {}
    scans = {name: ScanMeasures.of_case(case) for name, case in cases.items()}
    masks = {name: structures_of_case(case, labels) for name, case in cases.items()}
    core = Profile.of(list(scans.values()), list(masks.values()), core=True)
    units_matter = [channel.is_hounsfield for channel in core.channels]
    found = {}
    for name, scan in scans.items():
        geometry = list(geometry_oddities(scan, core, OTHERS))
        intensities = list(intensity_oddities(scan, core, channel_names, units_matter, OTHERS))
        found[name] = geometry + (intensities or list(_rescaled(scan, core, channel_names)))
        # A wrong spacing makes every size wrong, and an empty label has a warning of its own.
        if not geometry and any(structure.millilitres for structure in masks[name]):
            found[name] += structure_oddities(masks[name], core, list(labels.structures), OTHERS)
    frequency = Counter(kind for oddities in found.values() for kind in {oddity.kind for oddity in oddities})
    telling = {
        name: [oddity for oddity in oddities if oddity.is_certain or is_rare(frequency[oddity.kind], len(cases))]
        for name, oddities in found.items()
    }
    return {name: oddities for name, oddities in telling.items() if oddities}


def _rescaled(scan: ScanMeasures, core: Profile, names: Sequence[str]) -> Iterator[Oddity]:
    """The units of MR and PET vary by themselves, so only a large factor is worth a word."""
    for name, channel, usual in zip(names, scan.channels, core.channels, strict=True):
        if channel.is_image and usual.spread.side_by_factor(channel.spread, RESCALED_FACTOR):
            yield Oddity(
                "scale",
                f"The intensities of channel {name} span {number(channel.spread)}, and those of {OTHERS} "
                f"{usual.spread}. They are probably in other units, which matters unless each scan is normalised "
                "by itself.",
            )


def _channel_warnings(cases: Mapping[str, CaseStats], names: Sequence[str]) -> Iterator[str]:
    """These are mistakes even if every case has them."""
    masks: dict[int, list[str]] = {}
    copies: dict[tuple[int, int], list[str]] = {}
    for name, case in cases.items():
        scan = ScanMeasures.of_case(case)
        for index, channel in enumerate(scan.channels):
            if channel.is_mask:
                masks.setdefault(index, []).append(name)
        for pair in scan.copies():
            copies.setdefault(pair, []).append(name)
    for index, found in masks.items():
        yield (
            f"Channel {names[index]} holds a mask and not a scan in {counted(len(found), 'case')}: {some(found)}. "
            "If it was made from the labels, the network is given the answer and its scores mean nothing."
        )
    for (first, copy), found in copies.items():
        where = f"{counted(len(found), 'case')}: {some(found)}"
        yield f"Channel {names[copy]} is a copy of channel {names[first]} in {where}."
