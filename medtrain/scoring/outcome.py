"""Whether a structure, or one lesion of it, is in the reference and in the prediction."""

from enum import StrEnum


class Outcome(StrEnum):
    FOUND = "found"
    """In both the reference and the prediction. For a whole structure, the two need not overlap."""
    MISSED = "missed"
    FALSE_POSITIVE = "false_positive"
    ABSENT = "absent"
    UNKNOWN = "unknown"
    """Not drawn in the reference, so nothing can be said of the prediction."""

    @classmethod
    def of(cls, predicted_voxels: int, reference_voxels: int) -> "Outcome":
        if reference_voxels:
            return cls.FOUND if predicted_voxels else cls.MISSED
        return cls.FALSE_POSITIVE if predicted_voxels else cls.ABSENT
