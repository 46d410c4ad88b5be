"""Time what a run does before its first step and after its last, from the lines that it prints.

    python benchmarks/start_and_end.py --baseline OTHER_CHECKOUT -- --base_model MODEL

Flags after `--` go to finetune.py, which must hold rows out. Each checkout runs twice, first with an empty cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME
from markdown_table import print_headings, print_row


class Seconds(NamedTuple):
    """Of one run."""

    preparing: float  # Imports, data and the plan.
    loading: float  # With the checks.
    evaluating: float  # The starting model.
    end: float  # From the last step to the process's exit.


def timed(checkout: Path, flags: list[str], cache: str) -> Seconds:
    command = [sys.executable, "-u", str(checkout / "finetune.py"), *flags]
    environment = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        assert run.stdout
        lines = [(line, time.perf_counter() - started) for line in run.stdout]
    ended = time.perf_counter() - started
    if run.returncode:
        raise ChildProcessError(lines[-1][0])

    def time_of(pattern: str) -> float:
        return next(seconds for line, seconds in lines if re.match(pattern, line))

    planned = time_of("plan ")
    loaded = time_of("fast path ")
    return Seconds(planned, loaded - planned, time_of("step 0/") - loaded, ended - time_of(r"step (\d+)/\1 +loss"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="finetune.py's")
    parser.add_argument("--baseline", type=Path, help="another checkout of nibbletune, to run beside this one")
    args = parser.parse_args(argv)

    print_headings("Checkout", "Cache", "Imports and data", "Loading and checks", "First evaluation", "Start", "End")
    for checkout in filter(None, [Path(__file__).parents[1], args.baseline]):
        with tempfile.TemporaryDirectory() as scratch:
            for cache in ("empty", "filled"):
                *start, end = timed(checkout, [f"--output_dir={scratch}/{cache}", *args.flags], scratch)
                print_row(checkout.name, cache, *(f"{seconds:.1f}" for seconds in (*start, sum(start), end)))


if __name__ == "__main__":
    main()
