"""A thread that ends a run when the training thread cannot: it may be blocked in a collective, or in a long step."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from nibbletune.distributed.peers import POLL_SECONDS, Peers
from nibbletune.io import console
from nibbletune.io.errors import Failure, Stopped

GRACE_SECONDS = 10  # For the step in flight. torchrun kills 30 seconds after SIGTERM, and the save needs the rest.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _Abandoned(BaseException):
    """Raised in the middle of a step. Like KeyboardInterrupt, it passes any library's `except Exception`."""


class Watchdog:
    """Watches for stop signals and failed peers. If the step in flight does not end, it saves the last whole one."""

    def __init__(self, peers: Peers | None, is_main: bool, timeout: float) -> None:
        self.peers = peers
        self.is_main = is_main
        self.timeout = timeout
        self.stop_signal = 0
        self._rescue: Callable[[], int] | None = None
        self._stopped: Stopped | None = None  # Set once the step in flight is given up.
        self._signals_since_stopped = 0
        self._closed = threading.Event()
        self._ending = threading.Lock()
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_reader.setblocking(False)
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
        if self.peers:
            self.peers.close()
        self._signal_reader.close()
        self._signal_writer.close()

    def _watch(self) -> None:
        grace_ends_at = None
        while not self._closed.wait(POLL_SECONDS):
            self._receive_signals()
            # One of those signals is our own. With another, the step is stuck, and the user insists.
            if self._stopped and self._signals_since_stopped > 1:
                _exit(self._stopped)
            if self.peers:
                self._heed_peers(self.peers)

            if self.stop_signal and not grace_ends_at:
                grace_ends_at = time.monotonic() + GRACE_SECONDS
            is_overdue = grace_ends_at and time.monotonic() > grace_ends_at
            if is_overdue and self.is_main and self._rescue:
                if self.peers:
                    self._end(None)
                else:
                    self._interrupt_step()

    def _receive_signals(self) -> None:
        try:
            received = [number for number in self._signal_reader.recv(4096) if number in SIGNALS]
        except OSError:  # None has come.
            return
        if received and not self.stop_signal:
            self.stop_signal = received[0]
        if self._stopped:
            self._signals_since_stopped += len(received)

    def _heed_peers(self, peers: Peers) -> None:
        """Share any rank's stop signal, and end the process if a rank has failed."""
        stop_signal = self.stop_signal or peers.stop_signal
        if stop_signal:
            self.stop_signal = stop_signal
            peers.stop_signal = stop_signal
        failure = peers.failure()
        if failure:
            self._end(failure)

    def _try_rescue(self) -> int:
        """Save the last whole step. Returns its number, or 0 if nothing was saved."""
        try:
            return self._rescue() if self._rescue else 0
        except Exception as error:  # The fault that brought us here matters more.
            console.notice(f"the last step could not be saved: {error}")
            return 0

    def _interrupt_step(self) -> None:
        """Save, and make the training thread give up its step.

        This is for a lone process. It waits in no collective, so that thread can raise, and `main` return.
        """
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
            if self.peers:
                self.peers.report(failure)
            _exit(failure)


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, object], None], wake_up: socket.socket) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            # Python runs a handler only between bytecodes. The wake-up byte comes at once.
            # A profiler's signals can fill the socket, and Python's warning of that can deadlock.
            earlier_wake_up = signal.set_wakeup_fd(wake_up.fileno(), warn_on_full_buffer=False)
            restore.callback(signal.set_wakeup_fd, earlier_wake_up)
            for number in SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # As under nohup.
                    continue
                earlier_handler = signal.signal(number, handler)
                restore.callback(signal.signal, number, earlier_handler)
        yield


@contextlib.contextmanager
def deadline(seconds: float, failure: Failure) -> Iterator[None]:
    """End the process with `failure` if the block takes longer than this. It is for calls that may never return."""
    timer = threading.Timer(seconds, _exit, [failure])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _exit(failure: Failure) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.error(str(failure))
    else:
        time.sleep(3)  # Once a rank is gone, the launcher ends this node's first rank too, and that one has to speak.
    os._exit(failure.status)
