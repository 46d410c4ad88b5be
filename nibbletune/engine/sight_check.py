"""Before step 1, the model reads a picture as we hand it over, and as its own processor does. The two must agree.

Families differ in the positions and the masks of a picture's tokens, and one that we never saw may have its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.engine.comparisons import FAILED_ELSEWHERE
from nibbletune.engine.policy import Policy
from nibbletune.io import bars, console
from nibbletune.io.errors import UsageError, blaming_the_model, brief
from nibbletune.kernels.fast_path import NEED_PACKING, Optimization
from nibbletune.pictures import marks, sample
from nibbletune.vision.sight import Sight

_TEXT = f"Look at this. {{}}{sample.QUESTION} {sample.ANSWER}"
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@bars.phase("Checking the model's sight")
@torch.no_grad()
def require_sight(
    policy: Policy, sight: Sight, on_any_rank: Callable[[bool], bool], recover: Callable[[], None]
) -> None:
    """If they disagree in a pack, packing is turned off. If they still do, the job is refused."""
    name = policy.model.source.name
    policy.module.eval()
    with blaming_the_model(f"{name} does not run on a picture"):
        sequence, expected = _as_transformers_does(policy, sight)

    def fault() -> str | None:
        try:
            (batch,) = policy.batches([Group(sequence)], len(sequence.ids))
            error = float((policy.logprobs(batch).values - expected).norm() / expected.norm())
            is_close = error <= _TOLERANCES[policy.model.precision.dtype]
            found = None if is_close else f"its log-probabilities are {error:.1e} from transformers' own"
        except (NotImplementedError, TypeError, ValueError, IndexError) as raised:
            found = brief(raised).rstrip(".")
            recover()
        if not on_any_rank(found is not None):
            return None
        return found or FAILED_ELSEWHERE

    found = fault()
    if found and Optimization.PACKING in policy.fast_path.enabled:
        console.notice(f"with pictures, the fast path runs without packing on this model: {found}.")
        policy.fast_path.use(policy.fast_path.enabled - {Optimization.PACKING, *NEED_PACKING})
        policy.own_loop = None
        found = fault()
    if found:
        raise UsageError(f"{name} takes pictures in a way that we do not know: {found}. Choose another model.")


def _as_transformers_does(policy: Policy, sight: Sight) -> tuple[TokenSequence, Tensor]:
    """An example whose labels follow a picture, and their log-probabilities. Only the features are ours."""
    gallery = sight.gallery
    picture = gallery.built_in()
    prepared = gallery.processor.prepare(picture.pixels(), _TEXT.format(gallery.processor.marker))
    ids = np.array(gallery.with_own_ids(prepared["input_ids"][0].tolist(), marks.mark(str(picture.key))))
    is_label = np.arange(len(ids)) > np.flatnonzero(ids < 0)[-1] + 1
    labels = torch.from_numpy(ids[is_label]).to(policy.device)

    inputs: dict[str, Any] = {name: value.to(policy.device) for name, value in prepared.items() if "pixel" not in name}
    inputs["mm_encoder_outputs"] = {"image": sight.encoder_output(ids[ids < 0])}
    with policy.inference_mode():
        logits = policy.module(**inputs, use_cache=False, logits_to_keep=len(labels) + 1).logits[0, :-1]
    logprobs = logits.float().log_softmax(1).gather(1, labels[:, None].to(logits.device))[:, 0]
    return TokenSequence(ids, is_label), logprobs
