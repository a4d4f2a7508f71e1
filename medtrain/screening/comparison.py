"""How one scan, or one mask, differs from a profile, and what probably happened to it."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from medtrain.findings import Code, Finding
from medtrain.screening.hounsfield import has_own_units, is_not_hounsfield, looks_hounsfield, misses_window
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
"""No kind of scanning explains a voxel and a field of view that are both off by this much, along two axes."""
ONE_AXIS_FACTORS = 2.5, 50
"""The same for one axis, to raise a doubt and to be sure. Slices vary much in thickness and in number."""
SMALLEST_BODY_MM, LARGEST_BODY_MM = 2, 3000
SWAP_GAINS = 2.5, 4
"""How many times better two channels must fit when swapped, to raise a doubt and to be sure."""
UNITS_MARGIN, SHAPES_MARGIN = 4, 12
FEWEST_TO_EXPECT = 5
"""A structure is missed only if this many cases all had it."""

FIX_SPACING = "Write the spacing into its header in millimetres."
FIX_UNITS = "Convert the scan again from its source, with the slope and intercept applied and no window."


@dataclass(frozen=True)
class Scaling:
    """How the network is given a channel."""

    units_matter: bool
    """Whether it is scaled by constants, and not by each scan's own statistics."""
    window: tuple[float, float] | None = None


def geometry_findings(scan: ScanMeasures, profile: Profile, others: str) -> Iterator[Finding]:
    """`others` is what the sentence calls the profile's cases."""

    def scaled_axes(spacing_factor: float, extent_factor: float) -> int:
        """How many have both their voxels and their length too large, or both too small."""
        spacing = _sides(profile.spacing, scan.spacing, spacing_factor)
        agrees = scan.has_depth & (spacing == _sides(profile.extent, scan.extent, extent_factor))
        return max(int(np.count_nonzero(agrees & (spacing == side))) for side in (-1, 1))

    doubtful, sure = ONE_AXIS_FACTORS
    has_no_spacing = np.allclose(scan.spacing, 1)
    is_certain = (
        scaled_axes(UNIT_FACTOR, UNIT_FACTOR) >= (1 if has_no_spacing else 2)
        or scaled_axes(2 * UNIT_FACTOR, doubtful) >= 2  # Another field of view can hide a part of the factor.
        or scaled_axes(sure, sure)
    )
    extent = _extent(scan)
    if is_certain or scaled_axes(SPACING_FACTOR, EXTENT_FACTOR) >= 2 or scaled_axes(doubtful, doubtful):
        yield Finding(
            Code.SPACING_UNIT if is_certain else Code.ODD_SPACING,
            f"Its voxels of {by(scan.spacing)} mm make it {extent} mm large, and {others} have voxels of "
            f"{_box(profile.spacing)} mm. {_header_cause(scan.spacing, profile)}",
            FIX_SPACING if is_certain else "",
        )
    elif _sides(profile.extent, scan.extent, FIELD_OF_VIEW_FACTOR).any():
        yield Finding(
            Code.ODD_FIELD_OF_VIEW,
            f"Its field of view is {extent} mm, and that of {others} is {_box(profile.extent)} mm. It may show "
            "another part of the body, be cropped otherwise, or have its axes mixed up.",
        )
    elif (_sides(profile.spacing, scan.spacing, COARSER_FACTOR) > 0).any():
        # Finer voxels do no harm, since every scan is resampled.
        yield Finding(
            Code.COARSE_SCAN,
            f"Its voxels of {by(scan.spacing)} mm are much coarser than the {_box(profile.spacing)} mm of {others}.",
        )


def impossible_size(scan: ScanMeasures, is_of_body: bool) -> Iterator[Finding]:
    """This needs no other case. A scan that is not known to be of a body may be a microscope's."""
    lengths = np.array(scan.extent)[scan.has_depth]
    is_huge = np.count_nonzero(lengths > LARGEST_BODY_MM) >= 2
    if is_huge or (len(lengths) >= 2 and lengths.max() < SMALLEST_BODY_MM):
        yield Finding(
            Code.SPACING_UNIT if is_huge or is_of_body else Code.ODD_SPACING,
            f"Its voxels of {by(scan.spacing)} mm make it {_extent(scan)} mm large.",
            "Check the unit of the spacing in its header.",
        )


def _extent(scan: ScanMeasures) -> str:
    return by(tuple(float(number(size)) for size in scan.extent))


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


def content_findings(
    scan: ScanMeasures,
    names: Sequence[str],
    may_be_mask: Container[int] = (),
    may_be_blank: Container[int] = (),
    may_be_copy: Container[int] = (),
) -> Iterator[Finding]:
    """Channels that are no picture of their own."""
    fix = "Give the scan itself in its place."
    if all(channel.is_blank for channel in scan.channels):
        yield Finding(Code.BLANK_CHANNEL, f"It is blank: every voxel is {number(scan.channels[0].lowest)}.", fix)
        return
    for index, (name, channel) in enumerate(zip(names, scan.channels, strict=True)):
        if channel.is_blank and index not in may_be_blank:
            yield Finding(Code.BLANK_CHANNEL, f"Channel {name} is blank: every voxel is {number(channel.lowest)}.", fix)
        if channel.is_mask and index not in may_be_mask:
            message = f"Channel {name} has so few different values that it holds a mask, not a scan."
            yield Finding(Code.MASK_AS_SCAN, message, fix)
    for first, copy in scan.copies:
        if copy not in may_be_copy and scan.channels[copy].is_image:
            message = f"Channel {names[copy]} is a copy of channel {names[first]}."
            yield Finding(Code.COPIED_CHANNEL, message, "Give each channel its own file.")


def intensity_findings(
    scan: ScanMeasures, profile: Profile, names: Sequence[str], scalings: Sequence[Scaling], others: str
) -> Iterator[Finding]:
    copies = {index for pair in scan.copies for index in pair}
    pending = [index for index, channel in enumerate(scan.channels) if channel.is_image and index not in copies]
    pending = [index for index in pending if profile.channels[index].spread.cases]
    for one, other in combinations(list(pending), 2):
        gain = _gain_by_swapping(scan, profile, one, other) if {one, other} <= set(pending) else 0
        if gain > SWAP_GAINS[0]:
            is_certain = gain > SWAP_GAINS[1]
            if is_certain:
                pending = [index for index in pending if index not in (one, other)]
            yield Finding(
                Code.SWAPPED_CHANNELS if is_certain else Code.ODD_INTENSITIES,
                f"Channel {names[one]} looks like {names[other]} in {others}, and {names[other]} like {names[one]}. "
                f"Their files {'are' if is_certain else 'may be'} swapped.",
                f"Give the channels in the order {some(names, 16)}.",
            )
    for index in pending:
        channel, usual, scaling = scan.channels[index], profile.channels[index], scalings[index]
        if scaling.units_matter and _has_other_units(channel, usual):
            if usual.is_hounsfield:
                is_certain = is_not_hounsfield(channel, usual)
            else:
                is_certain = scaling.window is not None and misses_window(channel, *scaling.window)
            code = Code.NOT_HOUNSFIELD if is_certain else Code.ODD_INTENSITIES
            yield units_finding(code, channel, usual, names, index, others)
        elif _has_other_histogram(channel, usual):
            yield Finding(
                Code.ODD_INTENSITIES,
                f"{_subject(names, index)} are distributed unlike those of {others}. It may be another modality or "
                "sequence, or be preprocessed otherwise.",
            )


def hounsfield_for_other_units(
    scan: ScanMeasures, profile: Profile, names: Sequence[str], scalings: Sequence[Scaling]
) -> Iterator[Finding]:
    """For a network that has learnt from CT scans which were all converted alike."""
    for index, (channel, usual, scaling) in enumerate(zip(scan.channels, profile.channels, scalings, strict=True)):
        if scaling.units_matter and usual.spread.cases and has_own_units(usual) and looks_hounsfield(channel):
            yield Finding(
                Code.NOT_HOUNSFIELD,
                f"{_subject(names, index)} are Hounsfield units, and those of the training cases are not: they have a "
                f"median of {usual.percentiles[2]}.",
                "Convert the scan as the training cases were converted.",
            )


def units_finding(
    code: Code, channel: Intensities, usual: ChannelProfile, names: Sequence[str], index: int, others: str
) -> Finding:
    cause = "not in Hounsfield units, but shifted, rescaled or windowed" if usual.is_hounsfield else "in other units"
    is_certain = code is Code.NOT_HOUNSFIELD
    return Finding(
        code,
        f"{_subject(names, index)} run from {number(channel.lowest)} to {number(channel.highest)}, with a median of "
        f"{number(channel.percentiles[2])}, and {others} have a median of {usual.percentiles[2]}. "
        f"They {'are' if is_certain else 'may be'} {cause}.",
        FIX_UNITS if is_certain else "",
    )


def _subject(names: Sequence[str], index: int) -> str:
    return "Its intensities" if len(names) == 1 else f"The intensities of channel {names[index]}"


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
    margin = QUARTILE_MARGIN * (1 + 1 / usual.spread.cases)
    return any(each.side(share, margin) for each, share in zip(usual.quartiles, channel.quartiles, strict=True))


def _gain_by_swapping(scan: ScanMeasures, profile: Profile, one: int, other: int) -> float:
    """By the histograms' shapes or by the units, whichever tells. It is 0 unless both channels are out of place."""
    a, b = scan.channels[one], scan.channels[other]
    usual_a, usual_b = profile.channels[one], profile.channels[other]
    gains = [0.0]
    for by_units in (False, True):
        as_given = _misfit(a, usual_a, by_units), _misfit(b, usual_b, by_units)
        swapped = _misfit(a, usual_b, by_units) + _misfit(b, usual_a, by_units)
        # Few cases show only a part of each range.
        cases = min(usual_a.spread.cases, usual_b.spread.cases)
        if min(as_given) > 1 + (UNITS_MARGIN if by_units else SHAPES_MARGIN) / cases**1.5:
            gains.append(sum(as_given) / max(swapped, 0.1))
        if swapped > 1 + 2 * sum(as_given):
            break  # The shapes are plainly in the right order, and an MR scan's units may be anything.
    return max(gains)


def _misfit(channel: Intensities, usual: ChannelProfile, by_units: bool) -> float:
    """How far the channel lies outside the ranges, in their own widths."""
    if by_units:
        compared = [
            (usual.spread.logarithmic(), math.log(channel.spread), math.log(SPREAD_FACTOR) / 3),
            (usual.percentiles[2], channel.percentiles[2], 2 * PERCENTILE_SHARE * usual.spread.high),
        ]
    else:
        shares = zip(usual.quartiles, channel.quartiles, strict=True)
        compared = [(each, share, QUARTILE_MARGIN / 3) for each, share in shares]
    return sum(
        max(each.low - value, value - each.high, 0) / (each.high - each.low + least) for each, value, least in compared
    )


def structure_findings(
    structures: Sequence[StructureMeasures], profile: Profile, names: Sequence[str], others: str
) -> Iterator[Finding]:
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
        yield Finding(Code.MISSING_STRUCTURE, f"The mask has no {some(missing)}, which {others} have.")
    if sizes:
        yield Finding(Code.ODD_SIZE, f"Sizes in the mask are unlike those in {others}: {some(sizes, 4)}.")
    if pieces:
        yield Finding(Code.MANY_PARTS, f"The mask is in more parts than those of {others}: {some(pieces, 4)}.")
