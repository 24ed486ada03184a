"""A synchronous TensorBoard writer. With no background thread, a full disk raises an ordinary exception."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

FOLDER = "tensorboard"
PREFIX = "events.out.tfevents."


class EventFile:
    """A new TensorBoard event file in the folder `run`.

    The constructor deletes the run's earlier event files. A resumed run logs its whole history again, so they would
    show each step twice.
    """

    def __init__(self, run: Path) -> None:
        (run / FOLDER).mkdir(exist_ok=True)
        for earlier in (run / FOLDER).glob(f"{PREFIX}*"):
            earlier.unlink()
        self._file = run / FOLDER / f"{PREFIX}{time.time():.6f}"
        self._write(file_version="brain.Event:2")

    def add(self, scalars: Mapping[str, float | None], step: int) -> None:
        for tag, value in scalars.items():
            if value is not None:
                self._write(step=step, summary=summary.scalar(tag, value))

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._write(step=step, summary=summary.image(tag, pixels, dataformats="HWC"))

    def _write(self, **content: Any) -> None:
        with self._file.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **content).SerializeToString())
