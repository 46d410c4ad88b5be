"""The last layer's feed-forward, only where its output is read: at the tokens that predict a label."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from nibbletune.data.packing import Batch
from nibbletune.devices.copies import on_device_of
from nibbletune.kernels.outputs import in_form_of, main_output


def at_labels(forward: Callable[[Tensor], Any], x: Tensor, *, batch: Batch) -> Any:
    """`forward` of a token-wise module. The output is zero at all other tokens."""
    read = np.unique(batch.label_at)
    if len(read) in (0, batch.input_ids.size) or x.shape[:-1] != batch.input_ids.shape:
        return forward(x)
    places = on_device_of(x, read)
    output = forward(x.flatten(0, 1).index_select(0, places)[None])
    own = main_output(output)
    spread = own.new_zeros(batch.input_ids.size, own.shape[-1]).index_copy_(0, places, own.flatten(0, -2))
    return in_form_of(output, spread if own.ndim == 2 else spread.view(x.shape))  # Llama 4's returns its tokens flat.
