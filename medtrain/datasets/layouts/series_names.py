"""Names for DICOM series that no folder tells apart."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from medtrain.datasets.dataset import Case, Split

_TAGGED = re.compile(r"(.+)_[0-9a-f]{8}")


def tagged(name: str, series_uid: str) -> str:
    """A running number would pass to another patient when a series is added. A hash also tells nothing of anyone."""
    return f"{name}_{hashlib.sha256(series_uid.encode()).hexdigest()[:8]}"


def as_in_stored_splits(cases: Mapping[str, Case], splits: Sequence[Split]) -> dict[str, Case]:
    """A run that began when such series were numbered, in the order of their files, goes on with those names."""
    stored = {name for split in splits for name in (*split.train, *split.val)}
    counts, renamed = Counter[str](), {}
    for case in sorted(cases.values(), key=lambda case: case.images):
        if (found := _TAGGED.fullmatch(case.name)) and case.name not in stored:
            counts[found[1]] += 1
            numbered = f"{found[1]}_{counts[found[1]]}"
            case = replace(case, name=numbered) if numbered in stored and numbered not in cases else case
        renamed[case.name] = case
    return dict(sorted(renamed.items()))
