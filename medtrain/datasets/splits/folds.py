"""medtrain's own folds. A subject's fold follows from its name, so it stays when other cases are added."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.subject_names import common_ends, common_starts, subject_in_name, subject_key
from medtrain.datasets.subjects import linked, subject_keys

_NUMBER = re.compile(r"[0-9]{1,18}")
_ROUNDS = 4
"""How often counted subjects go round the folds before they start anew at another."""


def likely_groups(cases: Mapping[str, Case], scans: Mapping[str, str]) -> dict[str, list[str]]:
    """The cases that may be one subject's, under the key of each group: a doubtful likeness of names is enough."""
    # What is left of a name without its visit may still differ between the visits, as in `P1_tp1_3T` and `P1_tp2_7T`.
    open_names = {
        name: case.subject or name for name, case in cases.items() if case.subject in (None, subject_in_name(name))
    }
    texts = list(dict.fromkeys(open_names.values()))
    likely = common_starts(texts) | common_ends(texts)
    subjects = subject_keys(cases)
    keys = subjects | {name: subject_key(likely[text]) for name, text in open_names.items()}
    # Of several keys, the shortest and lowest is likeliest to have been there first.
    groups = linked(cases, keys, subjects, scans)
    return {min((len(keys[name]), keys[name]) for name in group)[1]: group for group in groups}


def deal_folds(groups: Mapping[str, list[str]], folds: int, earlier: Mapping[str, int]) -> list[list[str]]:
    """The validation cases of each fold. A group stays in the fold that `earlier` gives one of its cases."""
    dealt: list[list[str]] = [[] for _ in range(folds)]
    for key, names in groups.items():
        before = [earlier[name] for name in names if earlier.get(name, folds) < folds]
        dealt[min(before) if before else _fold_of(key, folds)].append(key)
    # Few subjects can leave a fold empty. This loan is the only choice that depends on the other subjects.
    for fold in dealt:
        if not fold:
            fullest = max(dealt, key=len)
            fullest.sort(key=lambda key: (earlier.keys().isdisjoint(groups[key]), _hashed(key)))
            fold.append(fullest.pop())
    return [[name for key in keys for name in groups[key]] for keys in dealt]


def holding_out(folds: Iterable[Iterable[str]], cases: Iterable[str]) -> tuple[Split, ...]:
    return tuple(Split(tuple(sorted(set(cases) - val)), tuple(sorted(val))) for val in map(set, folds))


def _fold_of(key: str, folds: int) -> int:
    """Subjects that are counted take turns, which evens out the folds as a hash alone would not."""
    number = sum(map(int, _NUMBER.findall(key)))
    return (number + _hashed(f"{_NUMBER.sub('#', key)} {number // (_ROUNDS * folds)}")) % folds


def _hashed(text: str) -> int:
    """It shuffles in a way that no seed or library version changes."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest())
