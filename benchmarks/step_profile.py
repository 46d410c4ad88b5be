"""Print where the time of a training step goes on a CPU, by kind of operation.

    python benchmarks/step_profile.py --data_path data.jsonl --batch_size 8

It takes finetune.py's flags, and times every operation of torch in the three steps after the first. The time that
Python spends between operations is left out.
"""

import runpy
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from markdown_table import print_headings, print_row
from roofline import KINDS, kind_of
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nibbletune.train.loop import Trainer


class Stopwatch(TorchDispatchMode):
    """Adds each operation's seconds to its kind."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs or {})
        seconds = time.perf_counter() - started
        inputs = [argument for argument in args if isinstance(argument, Tensor)]
        self.seconds[kind_of(function.__name__.partition(".")[0], inputs)] += seconds
        return result


def main() -> None:
    stopwatch = Stopwatch()
    step = Trainer._step

    def timed_step(trainer: Trainer, number: int) -> int:
        with stopwatch if number > 1 else nullcontext():
            return step(trainer, number)

    finetune = runpy.run_path(str(Path(__file__).parents[1] / "finetune.py"))["finetune"]
    with tempfile.TemporaryDirectory() as scratch, patch.object(Trainer, "_step", timed_step):
        finetune(["--max_steps=4", "--do_eval=False", f"--output_dir={scratch}", *sys.argv[1:]])
    total = sum(stopwatch.seconds.values())
    print_headings(*KINDS)
    print_row(*(f"{stopwatch.seconds[kind] / total:.0%}" for kind in KINDS))


if __name__ == "__main__":
    main()
