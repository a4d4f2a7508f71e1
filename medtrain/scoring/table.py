"""`cases.csv` and `lesions.csv`. Their version is the `format` of the `summary.json` beside them."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtrain.errors import UserError
from medtrain.findings import Code, warn
from medtrain.scoring.lesions import Detection, Lesion, share
from medtrain.scoring.metrics import Score
from medtrain.scoring.outcome import Outcome
from medtrain.text import TEXT_MARK, as_cell

NUMBER_COLUMNS = ("dice", "hd95_mm", "surface_dice", "volume_error_ml", "reference_ml", "predicted_ml")
REQUIRED_COLUMNS = ("case", "label", *NUMBER_COLUMNS, "outcome")
COLUMNS = (*REQUIRED_COLUMNS, "precision", "recall", "subject")
LESION_MEASURES = ("lesion_f1", "lesion_precision", "lesion_recall")
LESION_COUNTS = ("lesions_found", "lesions_missed", "lesions_false_positive")
_OUR_COLUMNS = (*COLUMNS, *LESION_MEASURES, *LESION_COUNTS)
_LESIONS_HEADER = ["case", "label", "lesion", *Lesion._fields]


def score_tables(folder: Path, scores: Sequence[Score]) -> tuple[dict[Path, str], list[Path]]:
    """For `write_together`: the tables' texts, and an earlier table of lesions if these scores have none."""
    texts, lesions = {folder / "cases.csv": cases_text(scores)}, folder / "lesions.csv"
    if any(score.detection for score in scores):
        return texts | {lesions: _as_text(_LESIONS_HEADER, (row for each in scores for row in _lesion_rows(each)))}, []
    return texts, [lesions] if is_lesion_table(lesions) else []


def cases_text(scores: Iterable[Score]) -> str:
    """A row per case and label."""
    scores = list(scores)
    columns = _OUR_COLUMNS if any(score.detection for score in scores) else COLUMNS
    metrics = list(dict.fromkeys(name for score in scores for name in score.metrics))
    header = [*columns, *(as_cell(f"metrics.{name}" if name in _OUR_COLUMNS else name) for name in metrics)]
    rows = ([*(_cell(score, column) for column in columns), *map(score.metrics.get, metrics)] for score in scores)
    return _as_text(header, rows)


def read_cases(path: Path) -> list[Score]:
    """The scores that `cases_text` was given, to the last bit, less the single lesions."""
    try:
        header, *rows = _read_table(path)
        return [_parse(dict(zip(header, row, strict=True))) for row in rows]
    except (KeyError, ValueError, csv.Error):
        raise UserError(
            f"{path} is not a table of scores with the columns {', '.join(REQUIRED_COLUMNS)}. "
            "Restore it, or write it again with `medtrain evaluate`."
        ) from None


def with_lesions(scores: Sequence[Score], path: Path) -> list[Score]:
    """The scores of `read_cases` with their lesions, which `path` must have in full."""
    damaged = UserError(
        f"{path} does not have the lesions that cases.csv counts. Restore the file that medtrain wrote."
    )
    lesions: dict[tuple[str, str], list[Lesion]] = {}
    try:
        for case, label, _, outcome, *numbers in list(_read_table(path))[1:]:
            key = case.removeprefix(TEXT_MARK), label.removeprefix(TEXT_MARK)
            lesions.setdefault(key, []).append(Lesion(Outcome(outcome), *map(float, numbers)))
    except (TypeError, ValueError, csv.Error):
        raise damaged from None
    completed = []
    for score in scores:
        detection = Detection.of(lesions.get((score.case, score.label), ()))
        if score.detection not in (None, detection):
            raise damaged
        completed.append(replace(score, detection=detection) if score.detection else score)
    return completed


def has_additions(path: Path, metrics: Iterable[str] = ()) -> bool:
    """Whether a table is there and has more than medtrain's own columns, with those of a run's `metrics`."""
    if not os.path.lexists(path):
        return False
    ours = {*_OUR_COLUMNS, *_LESIONS_HEADER, *metrics}
    with suppress(UserError, ValueError, csv.Error):
        header, *rows = _read_table(path)
        columns = {column.removeprefix(TEXT_MARK).removeprefix("metrics.") for column in header}
        return not columns <= ours or any(len(row) > len(header) for row in rows)
    return path.stat().st_size > 0


def set_aside_additions(folder: Path, metrics: Iterable[str]) -> None:
    """Before the tables are replaced: one that somebody has added to goes on as `cases-edited.csv`."""
    for path in (folder / "cases.csv", folder / "lesions.csv"):
        if has_additions(path, metrics):
            names = (f"{path.stem}-edited{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
            kept = path.rename(next(each for each in map(path.with_stem, names) if not os.path.lexists(each)))
            warn(Code.TABLE_KEPT, f"{path} has columns that are not medtrain's, so it is kept as {kept.name}.")


def is_lesion_table(path: Path) -> bool:
    with suppress(UserError, ValueError, csv.Error):
        return next(_read_table(path), None) == _LESIONS_HEADER
    return False


def _cell(score: Score, column: str) -> object:
    if column in LESION_COUNTS:
        return getattr(score.detection, column.removeprefix("lesions_"), None)
    value = getattr(score, column)
    return as_cell(value) if isinstance(value, str) else value


def _lesion_rows(score: Score) -> Iterator[tuple[object, ...]]:
    names = as_cell(score.case), as_cell(score.label)
    for number, lesion in enumerate(score.detection.lesions if score.detection else (), start=1):
        yield *names, number, *lesion


def _as_text(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue()


def _read_table(path: Path) -> Iterator[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield from filter(None, csv.reader(stream))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _parse(row: dict[str, str]) -> Score:
    def optional(column: str) -> float | None:
        return float(row[column]) if row[column] else None

    metrics = {}
    for column in (column for column in row if column not in _OUR_COLUMNS):
        with suppress(ValueError):  # Someone's notes.
            metrics[column.removeprefix(TEXT_MARK).removeprefix("metrics.")] = optional(column)
    score = Score(
        metrics=metrics,
        case=row["case"].removeprefix(TEXT_MARK),
        label=row["label"].removeprefix(TEXT_MARK),
        outcome=Outcome(row["outcome"]),
        dice=optional("dice"),
        hd95_mm=optional("hd95_mm"),
        surface_dice=optional("surface_dice"),
        volume_error_ml=optional("volume_error_ml"),
        reference_ml=float(row["reference_ml"]),
        predicted_ml=float(row["predicted_ml"]),
        subject=row.get("subject", "").removeprefix(TEXT_MARK) or None,
    )
    if row.get("lesions_found"):
        found, missed, false_positive = (int(row[column]) for column in LESION_COUNTS)
        score = replace(score, detection=Detection(found, missed, false_positive))
    if "precision" in row:
        return replace(score, precision=optional("precision"), recall=optional("recall"))
    return _with_precision_and_recall(score)


def _with_precision_and_recall(score: Score) -> Score:
    """A table from before it had these columns still gives them, through Dice and the two volumes."""
    if score.dice is None:
        return score
    predicted, expected = score.predicted_ml, score.reference_ml
    shared = min(score.dice * (predicted + expected) / 2, predicted, expected)
    return replace(score, precision=share(shared, predicted), recall=share(shared, expected))
