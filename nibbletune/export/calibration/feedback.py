"""Rounding with error feedback: GPTQ (Frantar et al., 2023), in the form that needs no inverse (Chee et al., 2023).

A layer's output is off by (W - Q) x, whose mean square is (W - Q) H (W - Q)^T for H = E[x x^T]. Write H = L D L^T, with
ones on L's diagonal, and round the columns from the last to the first. If each is first moved by the errors of those
after it, weighted by its column of L, then only its own rounding is left of the output's error, weighted by its D.
"""

import torch
from torch import Tensor

from nibbletune.export.calibration.hessians import Hessian
from nibbletune.formats import grids
from nibbletune.formats.codec import Encoded, concatenated
from nibbletune.formats.grids import Grid, GridFormat

# Damping is added to H's diagonal, as a share of its mean. It stands for the inputs that the data lacks, so it grows as
# the tokens get fewer for the width. With about one token an input, 0.1 left a quarter less KL on prose than 0.01.
_DAMPING_PER_INPUT_AND_TOKEN = 0.15
_LEAST_DAMPING = 0.01
_MOST_DAMPING = 0.3
_COLUMNS_AT_ONCE = 128  # Their errors reach all other columns in one product.
_WEIGHTS_AT_ONCE = 2**26


class Feedback:
    """How errors in a matrix's columns make up for each other, on the inputs that it has seen."""

    def __init__(self, hessian: Hessian) -> None:
        matrix = hessian.take()
        energies = matrix.diagonal().clone()
        self._order = energies.argsort(stable=True)  # The columns that matter most are last, and so rounded first.
        matrix = matrix[self._order[:, None], self._order].div_(energies.mean().clamp(min=1e-30))
        damping = _DAMPING_PER_INPUT_AND_TOKEN * len(matrix) / max(1, hessian.tokens)
        matrix.diagonal().add_(min(max(damping, _LEAST_DAMPING), _MOST_DAMPING))
        factor = torch.linalg.cholesky(matrix)
        roots = factor.diagonal().clone()
        self._shares = factor.div_(roots).T  # A row for each column, with the shares that it takes of others' errors.
        self._costs = roots.square()[self._order.argsort()]

    def quantize(self, weight: Tensor, target: GridFormat, columns: Tensor | slice = slice(None)) -> Encoded:
        """`weight` is (outputs, inputs). The result has its inputs in the order of `columns`."""
        inputs = weight.shape[1]
        device = self._order.device
        place_of_input = torch.arange(inputs, device=device)[columns].argsort()
        group_of_column = place_of_input[self._order] // target.group_size
        pieces = []
        for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // inputs)):
            rows = rows.to(device, torch.float32)
            fitted = target.fit(rows[:, columns], self._costs[columns])
            codes = self._codes(rows.T[self._order], target.grid(fitted), group_of_column.tolist(), target.highest_code)
            pieces.append(fitted | target.pack(codes[self._order.argsort()[columns]].T.contiguous()))
        return concatenated(pieces)

    def _codes(self, columns: Tensor, grid: Grid, group_of_column: list[int], highest_code: int) -> Tensor:
        """`columns` has a row for each of the weight's columns, in our order. It ends up with their errors."""
        steps = grid.steps.T.contiguous()
        offsets = grid.offsets.T.contiguous()
        inverse_steps = grids.inverse(steps)
        codes = torch.empty_like(columns, dtype=torch.uint8)
        for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
            start = max(0, end - _COLUMNS_AT_ONCE)
            moved = torch.addmm(columns[start:end], self._shares[start:end, end:], columns[end:])
            for index in reversed(range(start, end)):
                group = group_of_column[index]
                done = slice(index + 1, end)
                wanted = moved[index - start].addmv_(columns[done].T, self._shares[index, done])
                code = wanted.sub_(offsets[group]).mul_(inverse_steps[group]).round_().clamp_(0, highest_code)
                columns[index].sub_(offsets[group]).addcmul_(code, steps[group], value=-1)
            codes[start:end] = moved
        return codes
