"""The sums of x x^T over the inputs of linear layers and experts, gathered while the model runs."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BAND = 256  # Of the inputs. The sum is symmetric, so each band is multiplied only with those up to it.


class Hessian:
    """For one input, which several matrices may read."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._lower = torch.zeros(inputs, inputs, device=device)
        self.tokens = 0

    def add(self, x: Tensor) -> "Hessian":
        x = x.flatten(0, -2).float()
        self.tokens += len(x)
        for start in range(0, x.shape[1], _BAND):
            end = start + _BAND
            self._lower[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        return self

    def take(self) -> Tensor:
        """The whole matrix. Nothing is left here."""
        matrix = self._lower
        del self._lower
        for start in range(_BAND, len(matrix), _BAND):
            matrix[:start, start : start + _BAND] = matrix[start : start + _BAND, :start].T
        return matrix


class LayerInputs:
    """Its methods are hooks, for the modules of the layer that is running."""

    def __init__(self) -> None:
        self.hessians: dict[str, Hessian] = {}  # By the weights' names. Those that read one input share one.
        self._routed: dict[str, list[tuple[Tensor, Tensor]]] = {}  # Tokens, and the experts that each has chosen.
        self._last: tuple[Tensor, Hessian] | None = None

    def record(self, name: str, x: Tensor) -> None:
        if self._last and self._last[0] is x:
            self.hessians[name] = self._last[1]
            return
        if name not in self.hessians:
            self.hessians[name] = Hessian(x.shape[-1], x.device)
        self._last = (x, self.hessians[name].add(x))

    def record_experts(self, up_name: str, x: Tensor, chosen: Tensor) -> None:
        """All experts' first projection goes by all tokens, since one expert's own are too few for its width."""
        self.record(up_name, x)
        self._routed.setdefault(up_name, []).append((x, chosen))

    def of_each_expert(self, up_name: str, ups: Tensor, experts: Any) -> Iterator[Hessian]:
        """For their second projection, from the tokens that each has got. `experts` is their module."""
        x, chosen = map(torch.cat, zip(*self._routed.pop(up_name), strict=True))
        for expert, up in enumerate(ups):
            y = F.linear(x[(chosen == expert).any(1)], up.to(x))
            activated = experts._apply_gate(y) if experts.has_gate else experts.act_fn(y)
            yield Hessian(activated.shape[1], x.device).add(activated)
