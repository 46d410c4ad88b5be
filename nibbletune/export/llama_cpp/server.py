"""A private llama-server on loopback, started as a user would start it."""

import ctypes
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PROGRAM = "llama-server"
_LONGEST_WAIT = 1800  # Seconds, to load a large model or to answer on a small CPU.
_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_LOG_LINES_SHOWN = 3
_TRIES_FOR_A_CAUSE = 4


class ServerError(Exception):
    """The server did not start, or refused a request. The text is what it said."""


class TooSlow(ServerError):
    """The server did not answer in time."""


class Server:
    """A client of one llama-server. It chooses the port and the key that the server is started with."""

    def __init__(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port: int = probe.getsockname()[1]
        self.key = secrets.token_hex()  # The machine's other users must not read the prompts.
        self._direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route: str, seconds: float = _LONGEST_WAIT, /, **body: Any) -> Any:
        """The server's JSON reply. With a body the request is a POST, and without one a GET."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        content = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{route}", content, headers)
        try:
            with self._direct.open(request, timeout=seconds) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise ServerError(_message(error)) from None
        except TimeoutError as error:
            raise TooSlow(str(error)) from None
        except OSError as error:
            raise ServerError(str(error)) from None


@contextmanager
def serving(model: Path, context: int, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Serve a GGUF file. Only --jinja and `flags` bear on the prompt, and none of the user's own settings does."""
    server = Server()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_API_KEY"] = server.key
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads:
        environment["LLAMA_ARG_THREADS"] = threads
    command = [PROGRAM, "--model", str(model), "--jinja", "--host", "127.0.0.1", "--port", str(server.port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--no-warmup", *flags]
    for _ in range(_TRIES_FOR_A_CAUSE):
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, preexec_fn=_end_with_parent
            ) as process,
        ):
            try:
                if _comes_up(server, process):
                    yield server
                    return
            finally:
                process.kill()
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()]
        # A thread writes its log, and on a busy machine it may exit before that has written why.
        has_lost_the_cause = process.returncode == 1 and not errors
        if not has_lost_the_cause:
            break
    raise ServerError("\n".join(errors[:_LOG_LINES_SHOWN] or lines[-_LOG_LINES_SHOWN:]))


def _end_with_parent() -> None:
    """Have Linux kill this process when its parent ends, so that a killed export leaves no server behind."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _message(error: urllib.error.HTTPError) -> str:
    """The last line of the server's message. Those before it quote the template."""
    try:
        return json.load(error)["error"]["message"].strip().rpartition("\n")[2]
    except (ValueError, KeyError):
        return str(error)


def _comes_up(server: Server, process: subprocess.Popen[bytes]) -> bool:
    """Wait until the server answers. False if it ends first, or takes too long."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerError):
            return bool(server.ask("health"))
        time.sleep(0.02)
    return False
