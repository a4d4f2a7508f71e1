"""The colours that tell labels, folds and runs apart."""

import colorsys

# After Okabe and Ito, whose colours stay apart under colour blindness; all of these show on white and on a scan.
_FIRST = ("#2b83c6", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8a6fdf", "#a8a820")
_GOLDEN_RATIO = 0.618034


def colour(index: int) -> str:
    if index < len(_FIRST):
        return _FIRST[index]
    channels = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.7, 0.85)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
