"""The order of several studies, and the settings that set each apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from medtrain.report.comparison import have_same_cases
from medtrain.report.studies import Study
from medtrain.training.experiment import flatten

MOST_UNFOLDED = 3
"""With more studies than this, the page shows the ranking and folds all else."""
_NO_CHOICE = ("format", "trainer.pace", "data.cache_dir")
"""A run writes the first two by itself, and the third is only a place."""


@dataclass(frozen=True)
class Variant:
    """One value of a setting, and the studies that have it."""

    value: str
    studies: list[Study]


@dataclass(frozen=True)
class Row:
    study: Study
    rank: int | None
    """Equal scores share one. A study with no held-out score has none."""
    case_set: int | None
    """Studies that were scored on the same cases and labels share a number, from 1."""
    settings: dict[str, str]
    """Its values, without those that most studies share."""


def rank(studies: Sequence[Study]) -> list[Row]:
    """The best mean Dice first."""
    scores = {study: study.dice for study in studies if study.dice is not None and not study.has_seen_its_cases}
    ordered = sorted(studies, key=lambda study: (study not in scores, -(study.dice or 0.0)))
    settings = differing_settings(studies)
    case_sets = _case_sets([study for study in ordered if study.scores])
    return [
        Row(
            study,
            1 + sum(other > scores[study] for other in scores.values()) if study in scores else None,
            case_sets.get(study),
            _departures(study, settings),
        )
        for study in ordered
    ]


def _case_sets(studies: Sequence[Study]) -> dict[Study, int]:
    examples: list[Study] = []
    numbers = {}
    for study in studies:
        example = next((example for example in examples if have_same_cases(example, study)), None)
        if example is None:
            examples.append(study)
        numbers[study] = 1 + examples.index(example or study)
    return numbers


def differing_settings(studies: Sequence[Study]) -> dict[str, list[Variant]]:
    """Each setting on which the studies disagree, with its commonest value first. A first fold stands for all."""
    settings = {study: flatten(study.runs[0].config) for study in studies if study.runs and study.runs[0].config}
    differing = {}
    for key in dict.fromkeys(key for of_study in settings.values() for key in of_study if key not in _NO_CHOICE):
        by_value: dict[str, list[Study]] = {}
        for study, of_study in settings.items():
            by_value.setdefault(_as_typed(of_study.get(key)), []).append(study)
        if len(by_value) > 1:
            variants = [Variant(value, having) for value, having in by_value.items()]
            differing[key] = sorted(variants, key=lambda variant: -len(variant.studies))
    return differing


def _departures(study: Study, settings: dict[str, list[Variant]]) -> dict[str, str]:
    """A component's class comes first, and stands for its arguments, all of which may differ."""
    own = {
        key: variant.value
        for key, variants in settings.items()
        for variant in variants
        if study in variant.studies and 2 * len(variant.studies) <= sum(len(each.studies) for each in variants)
    }
    classes = {key.removesuffix("._target_"): value for key, value in own.items() if key.endswith("._target_")}
    peers = {name: _variant_of(study, settings[f"{name}._target_"]).studies for name in classes}
    departures = {name: target.rpartition(".")[2] for name, target in classes.items()}
    for key, variants in settings.items():
        component = next((name for name in classes if key.startswith(f"{name}.")), None)
        if component is None:
            departures |= {key: own[key]} if key in own else {}
        elif not set(peers[component]) <= set((variant := _variant_of(study, variants)).studies):
            departures[key] = variant.value  # It tells runs with that class apart.
    return departures


def _variant_of(study: Study, variants: Sequence[Variant]) -> Variant:
    return next(variant for variant in variants if study in variant.studies)


def _as_typed(value: Any) -> str:
    """As an override would give it."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_as_typed(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return {True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value)
