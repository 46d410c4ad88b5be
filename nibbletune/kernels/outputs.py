"""A module's output is a tensor, or a tuple that starts with it. Some mixtures also return their router's scores."""

from typing import Any

from torch import Tensor


def main_output(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def in_form_of(output: Any, tensor: Tensor) -> Any:
    """`tensor` in the place of the main output. Any further outputs become None."""
    if isinstance(output, Tensor):
        return tensor
    return tensor, *(None for _ in output[1:])
