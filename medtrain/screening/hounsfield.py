"""Intensities that no CT in Hounsfield units has, whatever part of the body it shows."""

from medtrain.screening.measures import Intensities
from medtrain.screening.profile import AIR_HOUNSFIELD, ChannelProfile

NARROWEST = 50
"""Any two tissues and their noise span more."""
LOWEST_TISSUE = -200
DENSE_BONE = 700
NO_TISSUE = -300
WIDE_FACTOR = 4
NARROWEST_SHARE_OF_WINDOW = 0.05


def looks_hounsfield(channel: Intensities) -> bool:
    """Whether it shows air and tissue where a CT has them. A CT that is cropped to the body's inside does not."""
    return channel.is_image and channel.lowest <= AIR_HOUNSFIELD and channel.percentiles[2] < 500


def is_not_hounsfield(channel: Intensities, usual: ChannelProfile) -> bool:
    """`usual` is of scans that are."""
    top = channel.percentiles[-1]
    is_narrow = channel.highest - channel.lowest < NARROWEST
    is_wide = channel.spread > WIDE_FACTOR * usual.reach.high and top > WIDE_FACTOR * max(
        usual.percentiles[-1].high, 100
    )
    lacks_negatives = channel.lowest >= 0 > usual.lowest.high
    is_raised = _is_raised(channel) and usual.percentiles[3].high < DENSE_BONE
    return is_narrow or is_wide or lacks_negatives or is_raised or top < NO_TISSUE


def misses_window(channel: Intensities, low: float, high: float) -> bool:
    """The window holds the labelled tissues of the training cases, and any scan of them reaches well into it."""
    is_narrow = channel.highest - channel.lowest < NARROWEST_SHARE_OF_WINDOW * (high - low)
    is_outside = channel.highest < low or channel.percentiles[0] > high
    is_raised = _is_raised(channel) and (high < DENSE_BONE or low <= AIR_HOUNSFIELD)
    return is_narrow or is_outside or is_raised or low < 0 <= channel.lowest


def _is_raised(channel: Intensities) -> bool:
    """It has no air, and a quarter of it is as dense as bone: the stored values, without their intercept."""
    return channel.percentiles[0] > LOWEST_TISSUE and channel.percentiles[3] > DENSE_BONE
