"""What run folders say of earlier training: the split that a run has begun on, and what its first weights know."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medtrain.config.layers import read_yaml
from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.splits.split_file import read_splits
from medtrain.datasets.splits.trained_on import TrainingSet, fingerprint, read_training_sets
from medtrain.datasets.subjects import with_inferred_subjects
from medtrain.errors import UserError
from medtrain.findings import Findings
from medtrain.runs.folder import RunDir

TRAINING_CASE = "training case "
"""Followed by its name, a key under `data` in a checkpoint."""


@dataclass(frozen=True)
class History:
    stored_splits: tuple[Split, ...] = ()
    """Those of a run that has begun, or of the cross-validation that it is a fold of."""
    has_begun: bool = False
    inherited: tuple[TrainingSet, ...] = ()
    """What trained the weights that the run starts from."""
    earlier_folds: dict[str, int] = field(default_factory=dict)
    """The fold that each case had in the run of those weights."""


def read_history(run_dir: str | None, init_from: str | None) -> History:
    run = RunDir(Path(run_dir)) if run_dir else None
    own = [each for each in (run, *run.folds().values()) if each.saved_checkpoints()] if run else []
    siblings = RunDir(run.path.parent).folds().values() if run and run.path.name.startswith("fold-") else ()
    begun = own or [each for each in siblings if each.saved_checkpoints()]
    source = RunDir.of_weights(Path(init_from)) if init_from else None
    # A run that has begun knows for itself, since its source may have changed or gone.
    inherited = (trained_on(own[0])[:-1] if own else ()) or (trained_on(source) if source else ())
    folds = enumerate(_splits_of(source) if source else ())
    earlier = {name: number for number, split in folds for name in (*split.val, *split.left_out)}
    return History(next(filter(None, map(_splits_of, begun)), ()), bool(own), inherited, earlier)


def trained_on(run: RunDir, _descendants: tuple[Path, ...] = ()) -> tuple[TrainingSet, ...]:
    """The run's own set is the last. There is none for a model that medtrain did not train."""
    with suppress(UserError):
        return read_training_sets(run.trained_on)
    # Without that file, the names are in the split, and a checkpoint also has the digests of their files.
    data, trainer = _stored_sections(run, "data", "trainer")
    digests = _digests_in_checkpoint(run)
    if not digests and (splits := _splits_of(run)):
        fold = data.get("fold")
        digests = dict.fromkeys(splits[fold if isinstance(fold, int) and 0 <= fold < len(splits) else 0].train, "")
    if not digests:
        return ()
    cases = with_inferred_subjects({name: Case(name, ()) for name in digests}, Findings())
    root = Path(data["root"]).resolve() if isinstance(data.get("root"), str) else None
    own = TrainingSet.of([fingerprint(case, files=digests[name]) for name, case in cases.items()], root)
    source = RunDir.of_weights(Path(trainer["init_from"])) if isinstance(trainer.get("init_from"), str) else None
    if source is None or source.path in _descendants:
        return (own,)
    return (*trained_on(source, (*_descendants, source.path)), own)


def _splits_of(run: RunDir) -> tuple[Split, ...]:
    with suppress(UserError):  # The split is then made anew, and a resume refuses one that differs.
        return read_splits(run.split)
    return ()


def _stored_sections(run: RunDir, *names: str) -> list[dict[str, Any]]:
    stored = {}
    with suppress(UserError):
        stored = read_yaml(run.config)
    return [stored[name] if isinstance(stored.get(name), dict) else {} for name in names]


def _digests_in_checkpoint(run: RunDir) -> dict[str, str]:
    for path in reversed(run.saved_checkpoints()):
        from medtrain.runs.weights import read_checkpoint  # Importing torch is slow, and `evaluate` needs no other.

        with suppress(UserError, KeyError):
            data = read_checkpoint(path)["data"]
            return {key.removeprefix(TRAINING_CASE): data[key] for key in data if key.startswith(TRAINING_CASE)}
    return {}
