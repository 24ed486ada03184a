"""Handling Ctrl-C, so that a search can stop early and still return its best result."""

import os
import signal
import threading
from types import FrameType
from typing import Self


class Interrupt:
    """Inside this context, the first Ctrl-C only sets `requested`. The second raises KeyboardInterrupt as usual."""

    def __init__(self, announce: bool) -> None:
        self.requested = False
        self._announce = announce
        self._installed = False

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = signal.getsignal(signal.SIGINT)
        # A handler that the calling program installed is left in place.
        if is_main_thread and self._previous in (signal.default_int_handler, signal.SIG_IGN):
            signal.signal(signal.SIGINT, self._request)
            self._installed = True
        return self

    def __exit__(self, *exception: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, self._previous)

    def _request(self, number: int, frame: FrameType | None) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
        if self._announce:
            os.write(2, b"\nStopping with the best plan so far. Press Ctrl-C again to abort.\n")
