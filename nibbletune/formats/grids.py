"""Integer grids: a weight is `step * code + offset`, with a step and an offset for each group of a row's inputs.

Quantizing to such a format has two stages. The format fits a grid to the weights, and then each weight gets a code on
it: the nearest, or the one that `export/calibration/feedback.py` chooses.
"""

import itertools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from nibbletune.formats.codec import Encoded

_WEIGHTS_AT_ONCE = 2**18  # Few enough to stay in the CPU's cache through the search.
# How a group's range may be stretched over the codes'. Above 1, its ends are cut. The best of many is mostly the one
# that happens to hit the weights, which is worth looking for only if no feedback will move them.
_FEW_STRETCHES = [0.94 + 0.03 * step for step in range(7)]
_MANY_STRETCHES = [0.92 + 0.015 * step for step in range(15)]
_SHIFTS = [-0.33, 0.0, 0.33]  # Of a grid with offsets, in steps. Likewise.


class Grid(NamedTuple):
    """Both tensors are (rows, groups), in float32."""

    steps: Tensor
    offsets: Tensor


class GridFormat(ABC):
    """A way to store a grid and its codes."""

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @property
    @abstractmethod
    def highest_code(self) -> int:
        """The lowest is 0."""

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None) -> Encoded:
        """All the format's tensors but the codes. With data, `importance` weighs each column's squared errors."""

    @abstractmethod
    def grid(self, encoded: Encoded) -> Grid:
        """The grid that `fit`'s tensors stand for, with their own rounding."""

    @abstractmethod
    def pack(self, codes: Tensor) -> Encoded:
        """The format's tensors for a matrix with a byte for each code."""

    def nearest(self, weight: Tensor) -> Encoded:
        """Quantize with no data."""
        weight = weight.float()
        fitted = self.fit(weight, None)
        steps, offsets = self.grid(fitted)
        groups = weight.unflatten(1, (-1, self.group_size))
        codes = (groups - offsets[..., None]).mul_(inverse(steps)[..., None]).round_().clamp_(0, self.highest_code)
        return fitted | self.pack(codes.flatten(1).to(torch.uint8))


def inverse(steps: Tensor) -> Tensor:
    """1 / steps, and 0 for a group that is all zeros."""
    return steps.reciprocal().nan_to_num_(posinf=0, neginf=0)


def centred_steps(weight: Tensor, importance: Tensor | None, group_size: int, zero: int, is_signed: bool) -> Tensor:
    """The best steps for codes from -`zero` to `zero` - 1.

    There is one more code below zero than above. A step that may be negative turns that side to the largest weight.
    """
    shares, stretches = _search_settings(weight, importance, group_size)

    def search(groups: Tensor) -> Tensor:
        low, high = groups.aminmax(dim=-1, keepdim=True)
        if is_signed:
            widest = torch.where(-low > high, low, high) / -zero
        else:
            widest = torch.maximum(low / -zero, high / (zero - 1))
        weighted = groups * shares
        best_gain = torch.zeros_like(widest)
        best = widest
        for stretch in stretches:
            codes = (groups * inverse(widest / stretch)).round_().clamp_(-zero, zero - 1)
            # Least squares gives the step for these codes, and how much of the weights' energy they then hold.
            agreement = (weighted * codes).sum(-1, keepdim=True)
            steps = agreement * inverse(codes.square_().mul_(shares).sum(-1, keepdim=True))
            gain = steps * agreement
            best = steps.where(gain > best_gain, best)
            best_gain = gain.maximum(best_gain)
        return best[..., 0]

    return torch.cat([search(groups) for groups in _pieces(weight, group_size)])


def shifted_grid(weight: Tensor, importance: Tensor | None, group_size: int, highest_code: int) -> Grid:
    """The best steps and offsets for codes from 0 to `highest_code`. No offset is above 0."""
    shares, stretches = _search_settings(weight, importance, group_size)

    def mean(values: Tensor) -> Tensor:
        return (values * shares).sum(-1, keepdim=True)

    def search(groups: Tensor) -> Tensor:
        low, high = groups.aminmax(dim=-1, keepdim=True)
        low = low.clamp(max=0)
        mean_weight = mean(groups)
        from_middle = (groups - (low + high) / 2) * inverse((high - low) / highest_code)
        least_error = torch.full_like(low, torch.inf)
        best = torch.zeros_like(low)
        for stretch, shift in itertools.product(stretches, _SHIFTS if importance is None else [0.0]):
            codes = (from_middle * stretch).add_(highest_code / 2 + shift).round_().clamp_(0, highest_code)
            # A least-squares line through the codes and their weights.
            mean_code = mean(codes)
            deviations = codes - mean_code
            slopes = mean(deviations * groups) * inverse(mean(deviations.square_()))
            offsets = (mean_weight - slopes * mean_code).clamp_(max=0)
            steps = (mean((groups - offsets).mul_(codes)) * inverse(mean(codes.square()))).clamp_(min=0)
            error = mean(codes.mul_(steps).add_(offsets).sub_(groups).square_())
            best = torch.cat([steps, offsets], -1).where(error < least_error, best)
            least_error = error.minimum(least_error)
        return best

    return Grid(*torch.cat([search(groups) for groups in _pieces(weight, group_size)]).unbind(-1))


def _search_settings(weight: Tensor, importance: Tensor | None, group_size: int) -> tuple[Tensor, list[float]]:
    """Each column's share in its group's error, and the stretches to try."""
    if importance is None:
        return weight.new_full([group_size], 1 / group_size), _MANY_STRETCHES
    by_group = importance.view(-1, group_size)
    return by_group / by_group.sum(-1, keepdim=True), _FEW_STRETCHES


def _pieces(weight: Tensor, group_size: int) -> tuple[Tensor, ...]:
    """Some rows at a time, as (rows, groups, group_size)."""
    rows_at_once = _WEIGHTS_AT_ONCE // weight.shape[1] if weight.device.type == "cpu" else len(weight)
    return weight.unflatten(1, (-1, group_size)).split(max(1, rows_at_once))
