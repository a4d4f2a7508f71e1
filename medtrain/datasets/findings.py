"""Faults and warnings gathered in one pass, so that nobody has to fix a dataset one run at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from medtrain.errors import UserError
from medtrain.text import counted


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a `UserError` as a fault, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.faults.append(str(error))

    def raise_faults(self, source: Path) -> None:
        faults = list(dict.fromkeys(self.faults))
        if faults:
            lines = [f"Found {counted(len(faults), 'fault')} in {source}:", *(f"  - {fault}" for fault in faults)]
            raise UserError("\n".join(lines + [f"Warning: {warning}" for warning in self.warnings]))
