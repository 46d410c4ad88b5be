"""News of the other ranks, through the launcher's key-value store, which works when the process group does not.

A call to the store never returns once its node has frozen, whatever its timeout. So only threads make them here, and
no one waits long for those.
"""

import json
import threading
import time
from contextlib import suppress
from typing import Any

from nibbletune.io.errors import RESUMING, Failure

POLL_SECONDS = 0.25
_SECONDS_FOR_AN_ANSWER = 3
_INTERRUPTED_STATUS = 130


class Peers:
    """A rank's heartbeat, its watch on the next rank's, and the news of any rank's failure or stop signal."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._next_rank = (rank + 1) % size
        self._patience = 0.9 * timeout  # Leaves time to save before NCCL aborts the process.
        self.stop_signal = 0  # Any rank's. Set it to tell the others.
        self._failure: Failure | None = None
        self._peer_beats = -1
        self._store_heard_at = self._peer_heard_at = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def failure(self) -> Failure | None:
        """Why the job cannot go on, if it cannot."""
        now = time.monotonic()
        if self._failure or now - self._peer_heard_at <= self._patience:
            return self._failure
        silent = "the first node" if now - self._store_heard_at > self._patience / 2 else f"rank {self._next_rank}"
        return Failure(f"{silent} has been silent for too long (--ddp_timeout); {RESUMING}")

    def report(self, error: BaseException) -> Failure | None:
        """Tell the other ranks. If one of them failed first, ours is an echo, and theirs is returned."""
        described = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        status = _INTERRUPTED_STATUS if isinstance(error, KeyboardInterrupt) else getattr(error, "status", 1)
        our_report = json.dumps([self._rank, described, status])
        first_report = our_report  # Unless the store answers, and has another.

        def publish_unless_late() -> None:
            nonlocal first_report
            with suppress(RuntimeError):
                first_report = self._store.compare_set("failure", "", our_report).decode()

        thread = threading.Thread(target=publish_unless_late, daemon=True)
        thread.start()
        thread.join(_SECONDS_FOR_AN_ANSWER)
        time.sleep(4 * POLL_SECONDS)  # The store may live in this process; let the others read it.
        return None if first_report == our_report else _parse_failure(first_report)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_SECONDS_FOR_AN_ANSWER)

    def _exchange(self) -> None:
        try:
            while not self._closed.wait(POLL_SECONDS):
                if self._store.check(["failure"]):
                    self._failure = _parse_failure(self._store.get("failure").decode())
                self._exchange_stop_signal()
                self._exchange_heartbeats()
        except RuntimeError:
            self._failure = self._failure or Failure(f"lost contact with the first node; {RESUMING}")

    def _exchange_stop_signal(self) -> None:
        if self.stop_signal:
            self._store.set("stop", str(self.stop_signal))
        elif self._store.check(["stop"]):
            self.stop_signal = int(self._store.get("stop"))

    def _exchange_heartbeats(self) -> None:
        self._store.add(f"beat{self._rank}", 1)
        peer_beats = self._store.add(f"beat{self._next_rank}", 0)  # Adding nothing reads the counter.
        self._store_heard_at = time.monotonic()
        if peer_beats != self._peer_beats:
            self._peer_beats = peer_beats
            self._peer_heard_at = self._store_heard_at


def _parse_failure(report: str) -> Failure:
    rank, message, status = json.loads(report)
    failure = Failure(f"on rank {rank}: {message}" if rank else message)
    failure.status = status
    return failure
