"""How each channel's intensities are scaled."""

from collections.abc import Sequence

import numpy as np

from medtrain.datasets.dataset import CaseStats
from medtrain.planning.mirroring import words
from medtrain.planning.plan import Normalization
from medtrain.planning.resolution import rounded

CT_WORDS = {"ct", "cta", "ctv", "ncct", "cect", "ldct"}
OTHER_MODALITY_WORDS = {"mr", "mri", "t", "flair", "adc", "dwi", "swi", "phase", "pet", "suv"}
"""`t` is the word in T1 and T2."""
AIR_HOUNSFIELD, DENSE_TISSUE_HOUNSFIELD, LOWEST_PADDING_HOUNSFIELD = -900, 100, -8192
HOUNSFIELD_RANGE = (-1000.0, 3000.0)
NARROWEST_HOUNSFIELD = 50.0


def plan_normalization(
    scheme: str | None, name: str, channel: int, cases: Sequence[CaseStats], may_compress: bool
) -> Normalization:
    """`scheme` is the user's choice, if any."""
    may_compress = may_compress and scheme is None
    lowest, highest = np.median([case.intensity_range[channel] for case in cases], axis=0)
    # Scanners fill what lies outside their field of view with a value far below air's, such as -32768.
    above_padding = np.median([case.intensity_percentiles[channel][0] for case in cases])
    darkest = above_padding if lowest < LOWEST_PADDING_HOUNSFIELD else lowest
    scheme = scheme or ("ct" if _is_ct(name, darkest, highest) else "zscore")
    if scheme != "ct":
        return Normalization(scheme)
    sample = np.concatenate([[], *(case.foreground_sample[channel] for case in cases if case.foreground_sample)])
    if may_compress and sample.size and lowest <= AIR_HOUNSFIELD and highest >= DENSE_TISSUE_HOUNSFIELD:
        return _compressed_ct(sample)
    low, high = np.percentile(sample, [0.5, 99.5]) if sample.size else (0, 0)
    if low == high:  # clipping to one value would erase the image
        low, high, sample = lowest, highest, np.array([lowest, highest])
    sample = sample.clip(low, high)
    return Normalization("ct", *map(rounded, (low, high, sample.mean(), sample.std() or 1)))


def _compressed_ct(labelled: np.ndarray) -> Normalization:
    """Centred on the labels' most common tissue. One linear window cannot show both a gland and the bone beside it."""
    ranked, span = np.sort(labelled), len(labelled) // 3
    widths = ranked[span:] - ranked[: len(ranked) - span]
    start = int(widths.argmin())
    centre, scale = ranked[start] + widths[start] / 2, max(2 * widths[start], NARROWEST_HOUNSFIELD)
    return Normalization("ct", *HOUNSFIELD_RANGE, rounded(centre), rounded(scale), compress=True)


def _is_ct(name: str, lowest: float, highest: float) -> bool:
    named = set(words(name))
    if bool(named & CT_WORDS) != bool(named & OTHER_MODALITY_WORDS):
        return bool(named & CT_WORDS)
    return bool(LOWEST_PADDING_HOUNSFIELD <= lowest <= AIR_HOUNSFIELD and highest >= DENSE_TISSUE_HOUNSFIELD)
