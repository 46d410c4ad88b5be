"""Run finetune.py with the arithmetic of a CPU that has AMX, on one that has not. It shows learning, and not speed.

    python benchmarks/simulated_amx.py --num_epochs 1 --batch_size 8

A product of bfloat16 matrices is summed in float32 and then rounded, as AMX does it. torch's own way is far slower.
"""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = ("mm", "bmm", "addmm", "addmm_")


class WidenedProducts(TorchDispatchMode):
    """Computes products of bfloat16 matrices in float32."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0]
        if name not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        result = function(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs or {})
        return args[0].copy_(result) if name.endswith("_") else result.bfloat16()


def main() -> int:
    script = runpy.run_path(str(Path(__file__).parents[1] / "finetune.py"))
    with (
        patch.object(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}),
        patch.object(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512"),
        WidenedProducts(),
    ):
        return script["main"]()


if __name__ == "__main__":
    sys.exit(main())
