"""Holds back Ctrl-C and SIGTERM until training reaches a point where it can be saved."""

import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """The first signal is only noted. A second acts at once."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[int, Any] = {}
        self._has_acted = False

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)

    def release(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, handler)

    def deliver(self) -> None:
        """Let a noted signal act: by default, as KeyboardInterrupt or as SystemExit(143)."""
        if self.received is not None and not self._has_acted:
            self._act(self.received, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
        else:
            self._act(number, frame)

    def _act(self, number: int, frame: FrameType | None) -> None:
        handler, self._has_acted = self._previous[number], True
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, frame)
