"""x W^T in float32 on a CPU, for the few rows of a decoding step. `F.linear` takes twice as long there, or more."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]

_PANEL_OUTPUTS = 48  # The width of MKL's kernel. Panels of 32 or 64 are slower.


def are_available(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """By oneDNN, as torch.compile has it computed."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def prepared(weight: Tensor) -> Product:
    """The product with a weight that is used many times, and so is worth copying into the kernel's own order."""
    if not _is_mkl_at_home():
        return partial(linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight))
    return partial(_by_panels, panels=_panels(weight), outputs=len(weight))


def _panels(weight: Tensor) -> Tensor:
    """(panels, inputs, 48), padded with zeros. It is written in place, since a head is too large for a third copy."""
    outputs, inputs = weight.shape
    whole, left_over = divmod(outputs, _PANEL_OUTPUTS)
    panels = weight.new_empty(whole + bool(left_over), inputs, _PANEL_OUTPUTS)
    panels[:whole] = weight[: outputs - left_over].reshape(whole, _PANEL_OUTPUTS, inputs).mT
    if left_over:
        panels[whole] = F.pad(weight[-left_over:].T, (0, _PANEL_OUTPUTS - left_over))
    return panels


def _by_panels(x: Tensor, panels: Tensor, outputs: int) -> Tensor:
    """MKL reads each panel of (inputs, 48) once, from start to end. That makes a step about a seventh shorter."""
    rows = x.reshape(1, -1, x.shape[-1])
    by_panel = torch.bmm(rows.expand(len(panels), -1, -1), panels)
    padded = by_panel.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return padded if padded.shape[-1] == outputs else padded[..., :outputs].contiguous()


def _is_mkl_at_home() -> bool:
    """On AMD's CPUs, it is several times slower than oneDNN."""
    return torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
