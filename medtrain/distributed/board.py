"""What the ranks of a job tell each other outside collectives: their state, a stop signal, and why the job ended."""

import json
import socket
from dataclasses import asdict, dataclass, field

import torch.distributed as dist

from medtrain.errors import Interrupted, MedtrainError, RunFailed, UserError


@dataclass(frozen=True)
class Verdict:
    """Why a job must end. The first one that is proposed stands."""

    message: str
    exit_code: int = 1
    author: int | None = None
    """The rank that proposed it, or `None` for the process that spawned the ranks."""
    host: str = field(default_factory=socket.gethostname)

    def as_error(self) -> MedtrainError:
        if self.exit_code > 128:
            return Interrupted(self.message, self.exit_code - 128)
        return UserError(self.message) if self.exit_code == UserError.exit_code else RunFailed(self.message)


@dataclass(frozen=True)
class Waiting:
    """A collective that a rank has entered and not left."""

    operation: str
    group: str
    sequence: int
    site: str


@dataclass(frozen=True)
class Status:
    serial: int
    """Counts up, so that a reader can tell a live rank from a silent one without comparing clocks."""
    quiet_seconds: float
    stack: list[str]
    waiting: Waiting | None
    host: str
    pid: int


class Board:
    def __init__(self, store: dist.Store, size: int) -> None:
        self._store, self._size = store, size

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def post_status(self, rank: int, status: Status) -> None:
        self._store.set(f"status/{rank}", json.dumps(asdict(status)))

    def statuses(self) -> dict[int, Status]:
        found = {}
        for rank in range(self._size):
            if raw := self._read(f"status/{rank}"):
                posted = json.loads(raw)
                found[rank] = Status(**posted | {"waiting": posted["waiting"] and Waiting(**posted["waiting"])})
        return found

    def post_signal(self, number: int) -> None:
        self._store.compare_set("signal", "", str(number))

    def signal(self) -> int:
        return int(self._read("signal") or 0)

    def propose(self, verdict: Verdict) -> Verdict:
        """Offer a verdict, and return the one that stands."""
        return Verdict(**json.loads(self._store.compare_set("verdict", "", json.dumps(asdict(verdict)))))

    def verdict(self) -> Verdict | None:
        raw = self._read("verdict")
        return Verdict(**json.loads(raw)) if raw else None
