"""The run's curves: `logs/metrics.jsonl` and TensorBoard's event file.

Both only grow, and each checkpoint notes their lengths. A resumed run cuts them back to that, so no step is doubled.
"""

import io
import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from medtrain.runs.folder import RunDir, writing

_EVENT_FILES = "events.out.tfevents.*.medtrain"


class History:
    def __init__(self, run: RunDir, lengths: Mapping[str, int], tensorboard: bool) -> None:
        self._run = run
        with writing(run.path):
            self._files = {"metrics": _reopen(run.history, lengths.get("metrics", 0))}
            # A new name makes a running TensorBoard read the file afresh.
            events = run.tensorboard / _EVENT_FILES.replace("*", f"{time.time():.6f}")
            for earlier in sorted(run.tensorboard.glob(_EVENT_FILES)):
                earlier.replace(events)
            self._events = None
            if tensorboard or events.exists():
                self._files["tensorboard"] = _reopen(events, lengths.get("tensorboard", 0))
                self._events = RecordWriter(self._files["tensorboard"]) if tensorboard else None
            if self._events and self._files["tensorboard"].tell() == 0:
                self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def record(
        self, stage: str, step: int, values: Mapping[str, float | None], picture: np.ndarray | None = None
    ) -> None:
        defined = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        line = json.dumps({"stage": stage, "step": step, **dict.fromkeys(values), **defined}, ensure_ascii=False)
        with writing(self._run.history):
            self._files["metrics"].write(line.encode() + b"\n")
            if self._events:
                entries = [Summary.Value(tag=f"{stage}/{name}", simple_value=value) for name, value in defined.items()]
                if picture is not None:
                    entries.append(Summary.Value(tag=f"{stage}/image, label, prediction", image=_png(picture)))
                event = Event(wall_time=time.time(), step=step, summary=Summary(value=entries))
                self._events.write(event.SerializeToString())
            for stream in self._files.values():
                stream.flush()

    def lengths(self) -> dict[str, int]:
        return {name: stream.tell() for name, stream in self._files.items()}

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the records that it counts on."""
        with writing(self._run.history):
            for stream in self._files.values():
                os.fsync(stream.fileno())

    def close(self) -> None:
        for stream in self._files.values():
            with suppress(OSError):
                stream.close()


def _reopen(path: Path, length: int) -> IO[bytes]:
    path.parent.mkdir(exist_ok=True)
    stream = path.open("ab")
    stream.seek(stream.truncate(min(length, stream.tell())))
    return stream


def _png(picture: np.ndarray) -> Summary.Image:
    encoded = io.BytesIO()
    Image.fromarray(picture).save(encoded, "PNG", compress_level=1)
    height, width, channels = picture.shape
    return Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=encoded.getvalue())
