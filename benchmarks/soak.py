"""Kill training at random moments and resume it, over and over. Every adapter must equal an uninterrupted run's."""

import argparse
import math
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import random_model
from markdown_table import print_headings, print_row

import finetune
from nibbletune import runs
from nibbletune.io import files
from nibbletune.runs.stored import list_checkpoints, read_status

_STEPS = 30
_FLAGS = f"--max_steps={_STEPS} --batch_size=4 --learning_rate=1e-3 --lora_dropout=0.1 --val_set_size=4 --eval_steps=15"
_FLAGS += " --save_steps=1 --save_total_limit=2 --ddp_timeout=60"
_SECONDS_AT_MOST = 300
_LOG_CHARACTERS_SHOWN = 3000

# Ranks are forked from a server that has imported the libraries, so that kills land in our code and not in those.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["nibbletune.evaluate.report", "transformers.models.llama.modeling_llama"])


def _run_rank(flags: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(finetune.main(flags))


def _log_of(folder: Path) -> Path:
    return folder.with_suffix(".log")


def _failure(what: str, folder: Path) -> SystemExit:
    return SystemExit(f"{what}:\n{_log_of(folder).read_text()[-_LOG_CHARACTERS_SHOWN:]}")


def launch(flags: list[str], ranks: int, folder: Path, kill_after: float | None = None, victim: int = 0) -> bool:
    """Train, and kill one rank after some seconds. Returns whether it was killed. The others must end by themselves."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    flags = [*flags, f"--output_dir={folder}"]
    processes = [
        _forks.Process(target=_run_rank, args=(flags, shared | {"RANK": str(rank)}, _log_of(folder)))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()

    processes[victim].join(_SECONDS_AT_MOST if kill_after is None else kill_after)
    is_killed = kill_after is not None and processes[victim].is_alive()
    if is_killed:
        processes[victim].kill()

    for process in processes:
        process.join(_SECONDS_AT_MOST)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    has_hung = None in statuses
    if has_hung or (any(statuses) and not is_killed):
        raise _failure(f"The ranks ended with {statuses}", folder)
    return is_killed


def is_finished(folder: Path) -> bool:
    return read_status(folder) == "finished"


def moment(folder: Path) -> str:
    """What a killed run was doing, as far as its folder tells."""
    if any(folder.glob(f".*{files.PARTIAL}")):
        return "in a write"
    saved = list_checkpoints(folder)
    if not saved:
        return "before the first checkpoint"
    return "after the last step" if max(saved) == _STEPS else "in a step or a restart"


def timed_run(flags: list[str], ranks: int, folder: Path) -> float:
    """Train from the start with no kill, and return the seconds that it took."""
    shutil.rmtree(folder, ignore_errors=True)
    started = time.monotonic()
    launch(flags, ranks, folder)
    return time.monotonic() - started


def soak(flags: list[str], ranks: int, kills: int, scratch: Path, chance: random.Random) -> tuple[int, Counter[str]]:
    """Kill and resume runs until there have been enough kills. Returns how many finished, and where the kills fell."""
    uninterrupted = scratch / "whole"
    timed_run(flags, ranks, uninterrupted)  # The first warms up.
    seconds = timed_run(flags, ranks, uninterrupted)

    folder = scratch / "killed"
    moments: Counter[str] = Counter()
    finished = 0
    while moments.total() < kills:
        while not is_finished(folder):
            kill_after = chance.uniform(0, seconds) if moments.total() < kills else None
            if launch(flags, ranks, folder, kill_after, victim=chance.randrange(ranks)):
                moments[moment(folder)] += 1
        if files.checksum(folder / runs.ADAPTER_WEIGHTS) != files.checksum(uninterrupted / runs.ADAPTER_WEIGHTS):
            raise _failure("An adapter differs", folder)
        shutil.rmtree(folder)
        finished += 1
    return finished, moments


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="shared among one and two ranks, and the optimizers")
    parser.add_argument("--optim", nargs="+", default=["adamw", "adamw_8bit"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    # Only a CPU repeats a run bit for bit.
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    settings = [(ranks, optim) for ranks in (1, 2) for optim in args.optim]
    kills = math.ceil(args.kills / len(settings))
    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        random_model.main(["toy", f"{scratch}/base"])
        flags = [*_FLAGS.split(), f"--base_model={scratch}/base", f"--cache_dir={scratch}/cache"]
        print_headings("Ranks", "Optimizer", "Kills", "Runs, all identical", "Where the kills fell")
        for ranks, optim in settings:
            finished, moments = soak([*flags, f"--optim={optim}"], ranks, kills, Path(scratch), chance)
            where = ", ".join(f"{count} {name}" for name, count in moments.most_common())
            print_row(ranks, optim, moments.total(), finished, where)


if __name__ == "__main__":
    main()
