"""What the names of cases say of whose they are."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from statistics import median

from medtrain.datasets.records import clean
from medtrain.imaging.filenames import name_key

_ENOUGH_GROUPS = 5
_MOST_USUAL_SCANS = 12
"""Of one subject, where the groups are few."""
_BY_CONVENTION = re.compile(r"(?<![^\W_])(sub-[^\W\d_][^\W_]*-\d{3,}|sub-[^\W_]+|BraTS-[A-Z]+-\d{5}(?=-\d{3}))")
"""BIDS names, also with a site before the number, and those of BraTS from 2023 on, which end in a visit."""
_REPEAT = re.compile(
    r"""
    (?<![a-z])
    (
        (frame|phase|echo|visit|ses|session|time[ _-]?point|time|tp|day|week|wk|month|year|fraction|fx|run|rep|repeat)
        [ _-]?\d+
        | (follow[ _-]?up|fu)([ _-]?\d\d?)?
        | baseline | bl | (pre|post)([ _-]?op)? | re(scan|test) | e[ds] | left | right
        | (?<=[ _.-])[tv]\d\d?
        | (?<![^ _.-])(19|20)\d\d[_.-]?(0[1-9]|1[0-2])[_.-]?[0-3]\d($|(?=[ _.-]+(case|p|pat|patient|subject)[ _-]?\d))
    )
    (?![a-z\d])
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""The part of a name that tells the scans of one subject apart."""
_PERSON = "patient|pat|pt|subject|subj|sub|participant|volunteer|animal|mouse|rat"
_UP_TO_PERSON = re.compile(rf".*?(?<![a-z])({_PERSON})[ _-]?\d+(?=[ _.-]+[a-z])", re.IGNORECASE)
"""Not before another number: in `patient01_017`, the first may be the site's."""
_ENDS_IN_PERSON = re.compile(rf"(.+?)[ _.-]+((?:{_PERSON}|case|id|p)[ _-]?\d+)", re.IGNORECASE)
_ENDS_IN_SITE = re.compile(
    r"(?<![a-z])(site|cent(er|re)|hospital|clinic|vendor|scanner|cohort|batch|dataset)[ _-]?(\d+|[a-z])?$",
    re.IGNORECASE,
)
_END_OF_PART = re.compile(r"(?<=[^\W_])(?=[\W_]|$)|(?<=\d)(?=[A-Za-z]+\d*$)")


def subject_key(subject: str) -> str:
    """What all spellings of one subject share, such as `P 07`, `p-07` and `P07`. Two numbers stay apart."""
    spaced = re.sub(r"[\s_\u00ad\u200c\u200d\u2060\u2010-\u2015-]+", " ", _plain(subject))
    return re.sub(r"(?<!\d) | (?!\d)", "", name_key(spaced))


def subject_in_name(name: str) -> str | None:
    """The subject that a name shows by its words: `site1_patient07` in `site1_patient07_visit2`."""
    if found := _BY_CONVENTION.search(name):
        return found[0]
    person = _UP_TO_PERSON.match(_plain(name))
    rest, repeats = _REPEAT.subn("", person[0] if person else _plain(name))
    rest = re.sub(r"([ _.-])[ _.-]+", r"\1", rest).strip(" _.-")
    return rest if (person or repeats) and re.search(r"\d", rest) and not _ENDS_IN_SITE.search(rest) else None


def common_starts(names: Collection[str]) -> dict[str, str]:
    """For each name, the shortest start that may be a subject's: `A07` of `A07_2`, and all of `north_017`.

    A start is passed over if it would leave few groups or a large one, as a site's does.
    """
    starts = {name: [name[: end.start()] for end in _END_OF_PART.finditer(name)] or [name] for name in names}
    chosen: dict[str, str] = {}
    for depth in range(max(map(len, starts.values()), default=0)):
        groups: dict[str, list[str]] = {}
        for name, own in starts.items():
            groups.setdefault(subject_key(chosen.get(name) or own[min(depth, len(own) - 1)]), []).append(name)
        if not _may_be_subjects([len(group) for group in groups.values()]):
            continue
        for name in (name for group in groups.values() if 3 * len(group) <= len(names) for name in group):
            if name not in chosen and depth < len(starts[name]) and not _ENDS_IN_SITE.search(starts[name][depth]):
                chosen[name] = starts[name][depth]
    return {name: chosen.get(name, name) for name in names}


def common_ends(names: Collection[str]) -> dict[str, str]:
    """The person after a word that may be a time point: `p7` of `m12_p7`. Not if the people are fewer than those."""
    found = {name: _ENDS_IN_PERSON.fullmatch(_plain(name)) for name in names}
    parts = {name: each.groups() for name, each in found.items() if each and not _ENDS_IN_SITE.search(each[1])}
    starts, ends = ({subject_key(each[side]) for each in parts.values()} for side in (0, 1))
    return {name: end for name, (_, end) in parts.items()} if len(ends) >= max(len(starts) + 1, _ENOUGH_GROUPS) else {}


def subjects_by_pattern(names: Collection[str]) -> dict[str, str]:
    """The common starts, where many of them share a few endings, as in `A07_1`, `A07_2`, `B12_1` and so on."""
    starts = {name: start for name, start in common_starts(names).items() if start != name}
    endings = {name_key(name.removeprefix(start)) for name, start in starts.items()}
    return starts if len(set(starts.values())) > len(endings) and len(starts) >= 3 * len(endings) else {}


def _may_be_subjects(sizes: Sequence[int]) -> bool:
    if len(sizes) < _ENOUGH_GROUPS:
        return max(sizes) < len(sizes)
    return median(sizes) <= max(_MOST_USUAL_SCANS, len(sizes))


def _plain(text: str) -> str:
    """With a plain space for a no-break or a narrow one."""
    return unicodedata.normalize("NFKC", clean(text))
