"""`cases.csv`: a row per case and label. Its version is the `format` of the `summary.json` beside it."""

import csv
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from medtrain.errors import UserError
from medtrain.files import write_text
from medtrain.scoring.metrics import Outcome, Score
from medtrain.text import TEXT_MARK, as_cell

NUMBER_COLUMNS = ("dice", "hd95_mm", "surface_dice", "volume_error_ml", "reference_ml", "predicted_ml")
COLUMNS = ("case", "label", *NUMBER_COLUMNS, "outcome")


def write_cases(path: Path, scores: Iterable[Score]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    scores = list(scores)
    metrics = list(dict.fromkeys(name for score in scores for name in score.metrics))
    writer.writerow([*COLUMNS, *(as_cell(f"metrics.{name}" if name in COLUMNS else name) for name in metrics)])
    for score in scores:
        numbers = (getattr(score, column) for column in NUMBER_COLUMNS)
        writer.writerow(
            [as_cell(score.case), as_cell(score.label), *numbers, score.outcome, *map(score.metrics.get, metrics)]
        )
    write_text(path, text.getvalue())


def read_cases(path: Path) -> list[Score]:
    """The scores that `write_cases` was given, to the last bit."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header, *rows = csv.reader(stream)
        return [_parse(dict(zip(header, row, strict=True))) for row in rows if row]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except (KeyError, ValueError, csv.Error):
        raise UserError(
            f"{path} is not a table of scores with the columns {', '.join(COLUMNS)}. "
            "Restore it, or write it again with `medtrain evaluate`."
        ) from None


def _parse(row: dict[str, str]) -> Score:
    def optional(column: str) -> float | None:
        return float(row[column]) if row[column] else None

    metrics = {}
    for column in (column for column in row if column not in COLUMNS):
        with suppress(ValueError):  # Someone's notes.
            metrics[column.removeprefix(TEXT_MARK).removeprefix("metrics.")] = optional(column)
    return Score(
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
    )
