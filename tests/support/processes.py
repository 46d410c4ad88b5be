"""Real processes for the tests of ranks, signals and kills.

Importing torch and transformers takes seconds, so most are forked from a server that has already done it.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import shortcuts
import tiny

FINETUNE = str(tiny.ROOT / "finetune.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

# The server finds its modules only through the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(tiny.ROOT), str(tiny.ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
)
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["preloaded"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.002)


def logged_step(folder="run"):
    with contextlib.suppress(OSError, ValueError, IndexError):
        return tiny.metrics(folder)[-1]["step"]
    return 0


def _rank(folder, environment, log, arguments, taken, prepare):
    import finetune

    shortcuts.take(taken, pytest.MonkeyPatch())
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if prepare:
        prepare(int(environment["RANK"]))
    sys.exit(finetune.main(arguments))


class Ranks(contextlib.AbstractContextManager):
    """Ranks with no launcher to end them, so that each has to end by itself. `prepare(rank)` runs first in each."""

    def __init__(self, size, options, prepare=None, by_rank=None, words=()):
        shared = {
            **os.environ,
            **ON_CPU,
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        self.logs, self.processes = [Path(f"rank{rank}.log").absolute() for rank in range(size)], []
        for rank, log in enumerate(self.logs):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": "0"}
            arguments = [*words, *tiny.as_flags(options | (by_rank or {}).get(rank, {}))]
            self.processes.append(
                _forks.Process(target=_rank, args=(os.getcwd(), environment, log, arguments, shortcuts.taken, prepare))
            )
            self.processes[-1].start()

    def signal(self, rank, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.processes[rank].pid, number)

    def running(self):
        return all(process.is_alive() for process in self.processes)

    def reach(self, step):
        wait_until(lambda: logged_step() >= step or not self.running())
        assert self.running(), self.output()

    def end(self, *statuses):
        """Wait for each rank to end with its status, and return what the first one printed."""
        for process in self.processes[: len(statuses)]:
            process.join(240)
        ended = tuple(process.exitcode for process in self.processes[: len(statuses)])
        assert ended == statuses, f"{ended}\n{self.output()}"
        return self.logs[0].read_text()

    def output(self):
        return "\n----\n".join(log.read_text() for log in self.logs if log.exists())

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.join()


def finish(size, options, prepare=None):
    with Ranks(size, options, prepare) as ranks:
        return ranks.end(*[0] * size)


def finish_as_typed(size, line):
    with Ranks(size, {}, words=line.split()) as ranks:
        return ranks.end(*[0] * size)


class Launched(contextlib.AbstractContextManager):
    """A launcher, as a user starts it."""

    def __init__(self, command, folder="."):
        Path(folder).mkdir(exist_ok=True)
        self.log = Path(folder, "launcher.log")
        with self.log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=os.environ | ON_CPU, stdout=file, stderr=file
            )

    def end(self, success=True):
        assert (self.process.wait(400) == 0) == success, self.log.read_text()
        return self.log.read_text()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [launcher := psutil.Process(self.process.pid), *launcher.children(recursive=True)]:
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.kill()


def launch(command, success=True):
    with Launched(command) as job:
        return job.end(success)


def torchrun(ranks, *flags):
    return [
        *TORCHRUN,
        *flags,
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
        "--",
        FINETUNE,
    ]


def node(rank, port):
    return [
        *TORCHRUN,
        f"--node_rank={rank}",
        "--nproc_per_node=1",
        f"--master_port={port}",
        "--nnodes=4",
        "--master_addr=127.0.0.1",
        FINETUNE,
    ]
