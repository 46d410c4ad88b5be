"""Kill training at random moments and resume it, over and over. Every adapter must equal an uninterrupted run's."""

import argparse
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

import finetune
from nibbletune import runs
from nibbletune.io import files
from nibbletune.runs.stored import list_checkpoints, read_status

_STEPS = 30
_FLAGS = f"--max_steps={_STEPS} --batch_size=4 --learning_rate=1e-3 --lora_dropout=0.1 --val_set_size=4 --eval_steps=15"
_FLAGS += " --save_steps=1 --save_total_limit=2 --ddp_timeout=60"
_SECONDS_AT_MOST = 300

# Ranks are forked from a server that has imported the libraries, so that kills land in our code and not in those.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["nibbletune.evaluate.report", "transformers.models.llama.modeling_llama"])


def _rank(flags: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(finetune.main(flags))


def launch(flags: list[str], ranks: int, folder: Path, kill_after: float | None = None, victim: int = 0) -> bool:
    """Whether it was killed. Then the other ranks have to end by themselves."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    log, flags = folder.with_suffix(".log"), [*flags, f"--output_dir={folder}"]
    jobs = [_forks.Process(target=_rank, args=(flags, shared | {"RANK": str(rank)}, log)) for rank in range(ranks)]
    for job in jobs:
        job.start()
    jobs[victim].join(_SECONDS_AT_MOST if kill_after is None else kill_after)
    if is_killed := kill_after is not None and jobs[victim].is_alive():
        jobs[victim].kill()
    for job in jobs:
        job.join(_SECONDS_AT_MOST)
    statuses = [job.exitcode for job in jobs]
    for job in jobs:
        job.kill()
    if None in statuses or (any(statuses) and not is_killed):
        raise SystemExit(f"The ranks ended with {statuses}:\n{log.read_text()[-3000:]}")
    return is_killed


def is_finished(folder: Path) -> bool:
    return read_status(folder) == "finished"


def moment(folder: Path) -> str:
    """What a killed run was doing, as far as its folder tells."""
    if any(folder.glob(f".*{files.PARTIAL}")):
        return "in a write"
    if not (saved := list_checkpoints(folder)):
        return "before the first checkpoint"
    return "after the last step" if max(saved) == _STEPS else "in a step or a restart"


def soak(flags: list[str], ranks: int, kills: int, scratch: Path, chance: random.Random) -> tuple[int, Counter[str]]:
    """The number of runs that were finished, and where the kills fell."""
    whole, folder, moments, finished = scratch / "whole", scratch / "killed", Counter[str](), 0
    for _ in ("warms up", "is timed"):
        shutil.rmtree(whole, ignore_errors=True)
        started = time.monotonic()
        launch(flags, ranks, whole)
        seconds = time.monotonic() - started
    while moments.total() < kills:
        while not is_finished(folder):
            kill_after = chance.uniform(0, seconds) if moments.total() < kills else None
            if launch(flags, ranks, folder, kill_after, chance.randrange(ranks)):
                moments[moment(folder)] += 1
        if files.checksum(folder / runs.ADAPTER_WEIGHTS) != files.checksum(whole / runs.ADAPTER_WEIGHTS):
            raise SystemExit(f"An adapter differs:\n{folder.with_suffix('.log').read_text()[-3000:]}")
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
    settings, chance = [(ranks, optim) for ranks in (1, 2) for optim in args.optim], random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        random_model.main(["toy", f"{scratch}/base"])
        flags = [*_FLAGS.split(), f"--base_model={scratch}/base", f"--cache_dir={scratch}/cache"]
        print("| Ranks | Optimizer | Kills | Runs, all identical | Where the kills fell |\n|---|---|---|---|---|")
        for ranks, optim in settings:
            kills = -(-args.kills // len(settings))
            finished, moments = soak([*flags, f"--optim={optim}"], ranks, kills, Path(scratch), chance)
            where = ", ".join(f"{count} {name}" for name, count in moments.most_common())
            print(f"| {ranks} | {optim} | {moments.total()} | {finished} | {where} |", flush=True)


if __name__ == "__main__":
    main()
