"""Small element-wise functions as one GPU kernel each, through torch.compile.

The number of tokens changes with every pack, so the first dimension of each matrix is dynamic and all others are
static: a function compiles once for each width, in the self-check, and never again in the run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Fuse = Callable[[Function], Function]  # `eager` or `compiled`.

_MOST_VARIANTS = 256  # Widths, types and devices together outnumber the eight that torch allows by default.


def eager(function: Function) -> Function:
    return function


@functools.cache
def compiled(function: Function) -> Function:
    """The function as one kernel. Its result has no gradient: callers write their own backward pass."""
    kernel = torch.compile(function, dynamic=False, fullgraph=True, options={"compile_threads": 1})

    @torch.no_grad()
    def call(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile again for these sizes.
            return function(*arguments)
        allow_many_variants()
        return kernel(*map(_with_dynamic_rows, arguments))

    return call


def allow_many_variants() -> None:
    """Raise torch's limit on recompiling, for this thread.

    The setting is a thread's own, and a backward pass has its own thread. `config.patch` leaks at every use.
    """
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS


def _with_dynamic_rows(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    # torch would compile again for other strides, even in a dimension of one, and for another base of a view.
    tensor = argument.contiguous().view(-1).view(argument.shape).detach()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
