"""Orientations as three letters, such as "LPS": the side of the body that each axis of an array grows towards."""

_RAS_AXIS = {"R": 0, "L": 0, "A": 1, "P": 1, "S": 2, "I": 2}


def is_orientation(letters: object) -> bool:
    return isinstance(letters, str) and sorted(_RAS_AXIS.get(letter, -1) for letter in letters) == [0, 1, 2]


def ras_axes(orientation: str) -> list[int]:
    """For each axis, the one of an array in RAS order that runs along it."""
    return [_RAS_AXIS[letter] for letter in orientation]


def reversed_axes(orientation: str) -> list[int]:
    """The axes of an array in RAS order that run the other way in `orientation`."""
    return [_RAS_AXIS[letter] for letter in orientation if letter in "LPI"]
