"""Before step 1, the fast path is compared with the stock path on the real model and device.

A part that disagrees or raises is turned off. That is how an architecture or a GPU that we never saw stays correct.
"""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune import console
from nibbletune.data.examples import Example
from nibbletune.errors import brief
from nibbletune.model import fused_norm, fusion
from nibbletune.model.comparisons import LayerByLayer, WholeModel
from nibbletune.model.quantized import QuantizedLinear, dequantize_with
from nibbletune.model.scorer import GPU_PARTS, NEED_PACKING, Part, Scorer

TEXT = (
    "A small boat left the harbour at dawn, and by noon it had passed the last of the islands. The crew ate bread "
    "and cheese, mended two nets, and watched the weather turn. When the rain came they were already on their way "
    "home, with enough fish to pay for the fuel and a little more."
)
_SHORT_LENGTH, _LONG_LENGTH = 22, 144
PACK_TOKENS = 3 * _LONG_LENGTH  # At most. They span several blocks of attention, and several tiles of a GPU's kernels.


def choose_parts(
    scorer: Scorer, text_ids: list[int], on_any_rank: Callable[[bool], bool], recover: Callable[[], None]
) -> None:
    """Turn on every part that runs and passes on every rank. `recover` cleans up after a pass that raised."""
    context = scorer.lazy.base.context_length or _LONG_LENGTH
    short, long = (_examples(text_ids, min(length, context)) for length in (_SHORT_LENGTH, _LONG_LENGTH))
    comparisons = WholeModel(scorer, short), LayerByLayer(scorer, long)

    def fault_of(parts: Collection[Part]) -> str | None:
        try:
            scorer.use(parts)
            errors = [comparison.errors() for comparison in comparisons]
            fault = _leak(scorer, short) if Part.PACKING in parts else None
        except Exception as error:  # Whatever an unknown model raises, the answer is to do without the part.
            fault = brief(error)
            recover()
        if on_any_rank(fault is not None):
            return fault or "it failed on another rank"
        faults = (comparison.fault(own, on_any_rank) for comparison, own in zip(comparisons, errors, strict=True))
        return next(filter(None, faults), None)

    scorer.verify_transform = True
    candidates = parts = _that_can_compile(scorer, on_any_rank)
    if fault_of(candidates):
        parts = []
        for part in candidates:
            if part in NEED_PACKING and Part.PACKING not in parts:
                continue
            scorer.ran.discard(part)
            if fault := fault_of([*parts, part]):
                console.notice(f"the fast path runs without {part} on this model: {fault.rstrip('.')}.")
            else:
                parts.append(part)
    scorer.verify_transform = False
    scorer.use([part for part in parts if part not in GPU_PARTS or on_any_rank(part in scorer.ran)])


def _that_can_compile(scorer: Scorer, on_any_rank: Callable[[bool], bool]) -> list[Part]:
    """The candidates. A missing compiler is found outside any pass, where FSDP's other ranks would be left waiting."""
    candidates, fault = scorer.candidates(), None
    if Part.COMPILED not in candidates:
        return candidates
    try:
        ones = torch.ones(2, 16, device=scorer.device, dtype=scorer.lazy.precision.dtype)
        fusion.compiled(fused_norm.normalize)(ones, ones[0], 1.0)
    except Exception as error:  # Most often the C compiler that Triton needs is missing.
        fault = brief(error).rstrip(".")
    if not on_any_rank(fault is not None):
        return candidates
    console.notice(f"the fast path runs without {Part.COMPILED}: {fault or 'they fail on another rank'}.")
    return [part for part in candidates if part not in (Part.COMPILED, Part.FLEX)]


def compile_dequantizing(model: nn.Module) -> None:
    """For generation, which has no other use for the fast path. One layer of each kind and shape is checked."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    try:
        for layer in {(layer.codec, layer.in_features): layer for layer in layers}.values():
            expected, layer.fuse = layer.weight, fusion.compiled
            torch.testing.assert_close(layer.weight, expected)
    except Exception as error:
        console.notice(f"generating without {Part.COMPILED}: {brief(error).rstrip('.')}.")
        dequantize_with(model, fusion.eager)
    else:
        dequantize_with(model, fusion.compiled)


def _examples(text_ids: list[int], length: int) -> list[Example]:
    """Two with a prefix in common, part of it trained, and one that stands apart."""
    first, second, third = np.resize(np.array(text_ids, np.int32), (3, length))
    shared = max(10, length // 4)
    sequences = first, np.concatenate([first[:shared], second[: shared - 1 : -1]]), third[: length * 2 // 3][::-1]
    return [Example(sequence.copy(), np.arange(len(sequence)) >= 6) for sequence in sequences]


def _leak(scorer: Scorer, examples: list[Example]) -> str | None:
    """The last example's loss must have a gradient of exactly zero at the tokens of the others, in any precision."""
    (batch,) = scorer.batches(examples, PACK_TOKENS)
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        losses = scorer.losses(batch)[0]
    losses[torch.from_numpy(batch.example_of_label == batch.example_of_label[-1])].mean().mul(2.0**-4).backward()
    scorer.model.zero_grad()
    assert batch.reach is not None and embedded[0].grad is not None
    foreign = torch.from_numpy(batch.reach <= batch.starts[-1])
    return "packed examples would see each other" if embedded[0].grad[0].cpu()[foreign].any() else None
