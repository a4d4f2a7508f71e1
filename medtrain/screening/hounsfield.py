"""Intensities that no CT in Hounsfield units has, whatever part of the body it shows."""

from medtrain.screening.measures import Intensities
from medtrain.screening.profile import AIR_HOUNSFIELD, ChannelProfile

NARROWEST = 50
"""Any two tissues and their noise span more."""
LOWEST_TISSUE = -200
DENSE_BONE = 700
NO_TISSUE = -300
BELOW_AIR = -1100
STORED_TISSUE = 900, 4096
"""Where the brightest tissues lie in a scanner's 12 bits, before the intercept is applied."""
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
    # A box in the lung has hardly any tissue either, but it has a vessel, and nothing that is thinner than air.
    is_lowered = top < NO_TISSUE and (channel.highest < NO_TISSUE or channel.percentiles[0] < BELOW_AIR)
    return is_narrow or is_wide or lacks_negatives or is_raised or is_lowered


def lacks_intercept(channel: Intensities) -> bool:
    """It may hold a CT's stored values: neither air nor fat is negative."""
    low, high = STORED_TISSUE
    return channel.is_image and channel.percentiles[0] >= 0 and low < channel.percentiles[-1] < high


def has_own_units(usual: ChannelProfile) -> bool:
    """Whether CT scans of this profile were normalised, saved in 8 bits or raised, and not merely clipped."""
    is_8_bits = usual.lowest.low >= 0 and 200 < usual.percentiles[-1].high <= 255
    is_raised = usual.percentiles[0].low >= 0 and usual.percentiles[-1].low > STORED_TISSUE[0]
    return usual.lowest.low > AIR_HOUNSFIELD and (usual.reach.high < NARROWEST or is_8_bits or is_raised)


def misses_window(channel: Intensities, low: float, high: float) -> bool:
    """The window holds the labelled tissues of the training cases, and any scan of them reaches well into it."""
    is_narrow = channel.highest - channel.lowest < NARROWEST_SHARE_OF_WINDOW * (high - low)
    is_outside = channel.highest < low or channel.percentiles[0] > high
    is_raised = _is_raised(channel) and (high < DENSE_BONE or low <= AIR_HOUNSFIELD)
    return is_narrow or is_outside or is_raised or low < 0 <= channel.lowest


def _is_raised(channel: Intensities) -> bool:
    """It has no air, and a quarter of it is as dense as bone: the stored values, without their intercept."""
    return channel.percentiles[0] > LOWEST_TISSUE and channel.percentiles[3] > DENSE_BONE
