"""How one scan, or one mask, differs from a profile, and what probably happened to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from medtrain.screening.measures import Intensities, ScanMeasures, StructureMeasures
from medtrain.screening.profile import (
    AIR_HOUNSFIELD,
    EXTENT_FACTOR,
    PERCENTILE_SHARE,
    QUARTILE_MARGIN,
    SIZE_FACTOR,
    SPACING_FACTOR,
    SPREAD_FACTOR,
    ChannelProfile,
    Profile,
    Range,
    number,
)
from medtrain.text import by, some

FIELD_OF_VIEW_FACTOR = 1.6
COARSER_FACTOR = 1.8
UNIT_FACTOR = 4
"""No kind of scanning explains a voxel and a field of view that are both off by this much."""
FEWEST_TO_EXPECT = 5
"""A structure is missed only if this many cases all had it."""


@dataclass(frozen=True)
class Oddity:
    kind: str
    text: str
    is_certain: bool = False
    """Whether it is a mistake even if many cases of a dataset have it."""


def geometry_oddities(scan: ScanMeasures, profile: Profile, others: str) -> Iterator[Oddity]:
    """`others` is what the sentence calls the profile's cases."""

    def spacing_sides(factor: float) -> np.ndarray:
        return _sides(profile.spacing, scan.spacing, factor)

    def extent_sides(factor: float) -> np.ndarray:
        return _sides(profile.extent, scan.extent, factor)

    extent = by(tuple(float(number(size)) for size in scan.extent))
    if (spacing_sides(SPACING_FACTOR) * extent_sides(EXTENT_FACTOR) > 0).any():
        yield Oddity(
            "header",
            f"Its voxels of {by(scan.spacing)} mm make it {extent} mm large, and {others} have voxels of "
            f"{_box(profile.spacing)} mm. {_header_cause(scan.spacing, profile)}",
            is_certain=bool((spacing_sides(UNIT_FACTOR) * extent_sides(UNIT_FACTOR) > 0).any()),
        )
    elif extent_sides(FIELD_OF_VIEW_FACTOR).any():
        yield Oddity(
            "field of view",
            f"Its field of view is {extent} mm, and that of {others} is {_box(profile.extent)} mm. It may show "
            "another part of the body, be cropped otherwise, or have its axes mixed up.",
        )
    elif (spacing_sides(COARSER_FACTOR) > 0).any():
        # Finer voxels do no harm, since every scan is resampled.
        yield Oddity(
            "resolution",
            f"Its voxels of {by(scan.spacing)} mm are much coarser than the {_box(profile.spacing)} mm of {others}.",
        )


def _sides(ranges: Sequence[Range], sizes: Sequence[float], factor: float) -> np.ndarray:
    return np.array([usual.side_by_factor(size, factor) for usual, size in zip(ranges, sizes, strict=True)])


def _box(ranges: Sequence[Range]) -> str:
    lows, highs = ("×".join(number(axis[end]) for axis in ranges) for end in (0, 1))
    return lows if lows == highs else f"{lows} to {highs}"


def _header_cause(spacing: Sequence[float], profile: Profile) -> str:
    usual = [math.sqrt(axis.low * axis.high) for axis in profile.spacing]
    ratio = float(np.median(np.divide(spacing, usual)))
    for unit, size in (("metres", 1e-3), ("centimetres", 0.1), ("micrometres", 1e3)):
        if 0.5 < ratio / size < 2:
            return f"Its header probably gives the spacing in {unit}."
    if np.allclose(spacing, 1):
        return "Its header has probably lost the spacing."
    return "The spacing in its header is probably wrong."


def content_oddities(scan: ScanMeasures, profile: Profile | None, names: Sequence[str]) -> Iterator[Oddity]:
    """Channels that are no picture of their own. Most of these need no profile."""
    if all(channel.is_blank for channel in scan.channels):
        yield Oddity("blank", f"It is blank: every voxel is {number(scan.channels[0].lowest)}.")
        return
    for index, (name, channel) in enumerate(zip(names, scan.channels, strict=True)):
        if channel.is_blank and not (profile and profile.channels[index].may_be_blank):
            yield Oddity("blank", f"Channel {name} is blank: every voxel is {number(channel.lowest)}.")
        # A network may well take a mask beside its scans, but hardly masks alone.
        mask_is_usual = profile.channels[index].may_be_mask if profile else any(c.is_image for c in scan.channels)
        if channel.is_mask and not mask_is_usual:
            yield Oddity("mask", f"Channel {name} has so few different values that it is probably a mask, not a scan.")
    for first, copy in scan.copies():
        if not (profile and profile.channels[copy].may_be_copy):
            yield Oddity("copy", f"Channel {names[copy]} is a copy of channel {names[first]}.")


def intensity_oddities(
    scan: ScanMeasures, profile: Profile, names: Sequence[str], units_matter: Sequence[bool], others: str
) -> Iterator[Oddity]:
    """Units matter in a channel that is scaled by constants, and not by each scan's own statistics."""
    copies = {index for pair in scan.copies() for index in pair}
    pending = [index for index, channel in enumerate(scan.channels) if channel.is_image and index not in copies]
    pending = [index for index in pending if profile.channels[index].spread.cases]
    for one, other in combinations(list(pending), 2):
        if {one, other} <= set(pending) and _are_swapped(scan, profile, one, other):
            pending = [index for index in pending if index not in (one, other)]
            yield Oddity(
                "swap",
                f"Channel {names[one]} looks like {names[other]} in {others}, and {names[other]} like {names[one]}. "
                "Their files are probably swapped.",
            )
    for index in pending:
        channel, usual = scan.channels[index], profile.channels[index]
        subject = "Its intensities" if len(names) == 1 else f"The intensities of channel {names[index]}"
        if units_matter[index] and _has_other_units(channel, usual):
            cause = "not in Hounsfield units, but shifted, rescaled or windowed"
            yield Oddity(
                "units",
                f"{subject} run from {number(channel.lowest)} to {number(channel.highest)}, with a median of "
                f"{number(channel.percentiles[2])}, and {others} have a median of {usual.percentiles[2]}. "
                f"They are probably {cause if usual.is_hounsfield else 'in other units'}.",
                is_certain=usual.is_hounsfield,
            )
        elif _has_other_histogram(channel, usual):
            yield Oddity(
                "histogram",
                f"{subject} are distributed unlike those of {others}. It may be another modality or sequence, "
                "or be preprocessed otherwise.",
            )


def _has_other_units(channel: Intensities, usual: ChannelProfile) -> bool:
    if usual.is_hounsfield and usual.lowest.high <= AIR_HOUNSFIELD and channel.lowest >= 0:
        return True
    # Whether air counts in the spread depends on the padding, so only the reading that fits best is judged.
    is_narrow = usual.spread.side_by_factor(channel.reach, SPREAD_FACTOR) < 0
    is_wide = usual.reach.side_by_factor(channel.spread, SPREAD_FACTOR) > 0
    margin = PERCENTILE_SHARE * usual.spread.high
    sides = [each.side(value, margin) for each, value in zip(usual.percentiles, channel.percentiles, strict=True)]
    # Another field of view can move the three quartiles, but a shift moves an end too.
    return is_narrow or is_wide or abs(sum(sides)) >= 4


def _has_other_histogram(channel: Intensities, usual: ChannelProfile) -> bool:
    if usual.is_hounsfield:
        return False  # A CT's histogram mostly tells how much air the scan takes in.
    if channel.lowest <= AIR_HOUNSFIELD and channel.percentiles[2] < 500 and usual.lowest.low >= 0:
        return True
    return any(
        each.side(share, QUARTILE_MARGIN) for each, share in zip(usual.quartiles, channel.quartiles, strict=True)
    )


def _are_swapped(scan: ScanMeasures, profile: Profile, one: int, other: int) -> bool:
    """Tried on the histograms alone too, since an MR scan's units may be anything."""
    a, b = scan.channels[one], scan.channels[other]
    usual_a, usual_b = profile.channels[one], profile.channels[other]
    for with_units in (False, True):
        as_given = _misfit(a, usual_a, with_units), _misfit(b, usual_b, with_units)
        swapped = _misfit(a, usual_b, with_units) + _misfit(b, usual_a, with_units)
        if min(as_given) > 1 and swapped < sum(as_given) / 4:
            return True
    return False


def _misfit(channel: Intensities, usual: ChannelProfile, with_units: bool) -> float:
    """How far the channel lies outside the ranges, in their own widths."""
    compared = [
        (each, share, QUARTILE_MARGIN / 3) for each, share in zip(usual.quartiles, channel.quartiles, strict=True)
    ]
    if with_units:
        compared.append((usual.spread.logarithmic(), math.log(channel.spread), math.log(SPREAD_FACTOR) / 3))
        compared.append((usual.percentiles[2], channel.percentiles[2], 2 * PERCENTILE_SHARE * usual.spread.high))
    return sum(
        max(each.low - value, value - each.high, 0) / (each.high - each.low + least) for each, value, least in compared
    )


def structure_oddities(
    structures: Sequence[StructureMeasures], profile: Profile, names: Sequence[str], others: str
) -> Iterator[Oddity]:
    missing, sizes, pieces = [], [], []
    for name, found, usual in zip(names, structures, profile.structures, strict=True):
        volumes = usual.millilitres
        if not volumes.cases:
            continue
        if found.millilitres == 0:
            if not usual.may_be_absent and volumes.cases >= FEWEST_TO_EXPECT:
                missing.append(name)
            continue
        # Lesions, whose sizes vary most, also lie furthest beyond the sizes seen so far.
        if volumes.side_by_factor(found.millilitres, SIZE_FACTOR * (volumes.high / volumes.low) ** 0.25):
            sizes.append(f"{name} has {number(found.millilitres)} ml against {volumes}")
        if found.parts > 2 * usual.most_parts + 2:
            pieces.append(f"{name} has {found.parts} against at most {usual.most_parts}")
    if missing:
        yield Oddity("missing", f"The mask has no {some(missing)}, which {others} have.")
    if sizes:
        yield Oddity("size", f"Sizes in the mask are unlike those in {others}: {some(sizes, 4)}.")
    if pieces:
        yield Oddity("parts", f"The mask is in more parts than those of {others}: {some(pieces, 4)}.")
