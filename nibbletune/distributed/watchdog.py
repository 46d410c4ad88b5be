"""A thread that ends a run when the training thread cannot: it may be blocked in a collective, or in a long step.

Ranks reach each other through the launcher's key-value store, which works when the process group does not.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nibbletune import console
from nibbletune.errors import RESUMING, Failure, Stopped

GRACE_SECONDS = 10  # For the step in flight. torchrun kills 30 seconds after SIGTERM, and the save needs the rest.
POLL_SECONDS = 0.25
SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Abandoned(BaseException):
    """Raised in the middle of a step. Like KeyboardInterrupt, it passes any library's `except Exception`."""


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.stop_signal = 0
        self._rescue: Callable[[], int] | None = None
        self._stopped: Stopped | None = None  # Set once the step in flight is given up.
        self._closed, self._ending = threading.Event(), threading.Lock()
        self._signals, self._signal_writer = socket.socketpair()
        self._signals.setblocking(False)
        self._signal_writer.setblocking(False)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def guarding(self, rescue: Callable[[], int]) -> Iterator[None]:
        """Turn signals into a request to stop. `rescue` saves the last whole step, and returns its number."""

        def request_stop(number: int, frame: object) -> None:
            self.stop_signal = self.stop_signal or number
            if self._stopped:
                raise _Abandoned

        self._rescue = rescue
        try:
            with _handling_signals(request_stop, self._signal_writer):
                try:
                    yield
                except Exception:
                    self._try_rescue()
                    raise
                finally:
                    with self._ending:
                        self._rescue = None
        except _Abandoned:
            assert self._stopped
            raise self._stopped from None

    def close(self) -> None:
        with self._ending:
            self._closed.set()
        self._thread.join(timeout=2)
        self._signals.close()
        self._signal_writer.close()

    def first_failure(self, error: BaseException) -> Failure | None:
        """Tell the other ranks. If one of them failed first, ours is an echo, and theirs is returned."""
        described = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        status = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "status", 1)
        report = json.dumps([self.rank, described, status])
        try:
            first = self.store.compare_set("failure", "", report).decode()
        except RuntimeError:
            return None
        time.sleep(4 * POLL_SECONDS)  # The store may live in this process; let the others read it.
        return None if first == report else _failure(first)

    def _watch(self) -> None:
        beat, beat_at, stop_at, signals_since = -1, time.monotonic(), None, 0
        while not self._closed.wait(POLL_SECONDS):
            with contextlib.suppress(OSError):
                numbers = [number for number in self._signals.recv(64) if number in SIGNALS]
                self.stop_signal = self.stop_signal or next(iter(numbers), 0)
                signals_since += len(numbers)
            if self._stopped and signals_since > 0:  # The step is stuck in native code, and the user insists.
                _exit(self._stopped)
            now = time.monotonic()
            if self.store:
                try:
                    if (latest := self._exchange()) != beat:
                        beat, beat_at = latest, now
                except RuntimeError:
                    self._end(Failure(f"lost contact with the first node; {RESUMING}"))
                if now - beat_at > 0.9 * self.timeout:  # Leaves time to save before NCCL aborts the process.
                    silent = f"rank {(self.rank + 1) % self.size} has been silent for too long (--ddp_timeout)"
                    self._end(Failure(f"{silent}; {RESUMING}"))
            stop_at = stop_at or (now + GRACE_SECONDS if self.stop_signal else None)
            if stop_at and now > stop_at and self.rank == 0 and self._rescue:
                if self.store:
                    self._end(None)
                else:
                    self._interrupt_step()
                    signals_since = -1  # It sends one itself.

    def _exchange(self) -> int:
        """Trade news with the store, and return the next rank's heartbeat."""
        if self.store.check(["failure"]):
            self._end(_failure(self.store.get("failure").decode()))
        if self.stop_signal:
            self.store.set("stop", str(self.stop_signal))
        elif self.store.check(["stop"]):
            self.stop_signal = int(self.store.get("stop"))
        self.store.add(f"beat{self.rank}", 1)
        return self.store.add(f"beat{(self.rank + 1) % self.size}", 0)

    def _try_rescue(self) -> int:
        try:
            return self._rescue() if self._rescue else 0
        except Exception as error:  # The fault that brought us here matters more.
            console.notice(f"the last step could not be saved: {error}")
            return 0

    def _interrupt_step(self) -> None:
        """A lone process waits in no collective, so its training thread can raise, and `main` return."""
        with self._ending:
            if self._rescue:
                self._stopped = Stopped(self.stop_signal, self._try_rescue())
                self._rescue = None  # What is interrupted must not be saved.
                signal.pthread_kill(threading.main_thread().ident or 0, self.stop_signal)

    def _end(self, failure: Failure | None) -> None:
        """Exit the process. With no failure, it is a request to stop that the step in flight has outlasted."""
        with self._ending:
            if self._closed.is_set():
                return
            if failure:  # Should the save hang too, the job still has to end.
                threading.Timer(self.timeout, _exit, [failure]).start()
            step = self._try_rescue()
            failure = failure or Stopped(self.stop_signal, step)
            self.first_failure(failure)
            _exit(failure)


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, object], None], wake_up: socket.socket) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            # Python runs a handler only between bytecodes. The wake-up byte comes at once.
            restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake_up.fileno()))
            for number in SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _failure(report: str) -> Failure:
    rank, message, status = json.loads(report)
    failure = Failure(f"on rank {rank}: {message}" if rank else message)
    failure.status = status
    return failure


def _exit(failure: Failure) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.error(str(failure))
    else:
        time.sleep(3)  # Once a rank is gone, the launcher ends this node's first rank too, and that one has to speak.
    os._exit(failure.status)
