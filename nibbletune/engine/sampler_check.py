"""Before the sampler's own loop answers anything, it is compared with the model's forward pass, on the real device.

A model that it fails on generates through transformers. A GPU that cannot replay its steps launches each kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.engine.policy import Policy
from nibbletune.engine.verdicts import KeptVerdict
from nibbletune.formats.layers import QuantizedLinear
from nibbletune.io import bars, console
from nibbletune.io.errors import brief
from nibbletune.memory.kv_cache import Footprint
from nibbletune.model import adapters
from nibbletune.sampling.requests import Capacity, Completion, Request, SamplingSettings
from nibbletune.sampling.sampler import OwnLoop, Sampler

_TEXT = "A small boat left the harbour at dawn, and by noon it had passed the last of the islands."
_SHARED_TOKENS = 9
_PROMPT_TOKENS = 64  # All of them, at once.
# The mean difference between the two log-probabilities of a sampled token. A fault makes it several times as much.
_ALLOWED_GAP = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}


@bars.phase("Checking the sampler")
def fastest_loop(
    policy: Policy,
    tokenizer: Any,
    on_any_rank: Callable[[bool], bool] = bool,
    recover: Callable[[], None] = lambda: None,
) -> OwnLoop | None:
    """The fastest form of our loop that passes on every rank. `recover` cleans up after a forward pass that raised."""
    forms = [False] if on_any_rank(not _can_replay(policy)) else [True, False]
    verdict = KeptVerdict(policy, "sampler", forms[0])
    footprint = verdict.read()
    if not on_any_rank(footprint is None):
        return OwnLoop(forms[0], Footprint(*footprint))

    for replays in forms:
        # A graph is warmed up by the first step, captured at the second, and meets new inputs at the third.
        requests = _requests(tokenizer(_TEXT).input_ids, new_tokens=3 if replays else 2)
        sampler = Sampler(policy.model, policy.device, OwnLoop(replays))
        try:
            fault = _fault(policy, sampler, requests)
        except Exception as error:  # Whatever an unknown model raises, the answer is the slower way.
            fault = brief(error).rstrip(".")
            recover()
        if not on_any_rank(fault is not None):
            if replays == forms[0]:  # A fault may pass, and is looked for again.
                verdict.keep(sampler.footprint)
            return OwnLoop(replays, sampler.footprint)
        slower_way = "answers come with no CUDA graphs" if replays else "answers come from transformers' own loop"
        console.notice(f"{slower_way}, which is slower: {fault or 'ours fails on another rank'}.")
    return None


def _can_replay(policy: Policy) -> bool:
    """Whether a decoding step stays on one GPU, and never needs the host."""
    model = policy.model
    is_on_one_gpu = {parameter.device for parameter in model.module.parameters()} == {policy.device}
    _, trained_ids, _ = adapters.trained_rows(model.module.get_input_embeddings())
    fetches_weights = policy.offloader.holds_weights or isinstance(model.module, FSDPModule)
    needs_host = model.experts or trained_ids or model.source.unscaled_length
    return policy.device.type == "cuda" and is_on_one_gpu and not fetches_weights and not needs_host


def _requests(text_ids: list[int], new_tokens: int) -> list[Request]:
    """Two prompts that begin alike, and one that stands apart."""
    ids = np.resize(text_ids, 2 * _SHARED_TOKENS).tolist()
    shared = ids[:_SHARED_TOKENS]
    rest = ids[_SHARED_TOKENS:]
    prompts = [shared + rest[:5], shared + rest[:-4:-1], rest]
    return [Request(prompt, new_tokens, seed) for seed, prompt in enumerate(prompts)]


def _fault(policy: Policy, sampler: Sampler, requests: list[Request]) -> str | None:
    # Room to copy one layer's weights, so that every kind of product runs.
    linears = [module for module in policy.model.layers[0].modules() if isinstance(module, QuantizedLinear)]
    weights = sum(linear.in_features * linear.out_features for linear in linears)
    copy_bytes = weights * policy.model.precision.dtype.itemsize
    capacity = Capacity(len(requests), _PROMPT_TOKENS, spare_bytes=math.inf, copy_bytes=copy_bytes)
    with policy.inference_mode():
        # Greedy tokens are so likely that a fault would hardly change their log-probabilities.
        completions = sampler.generate(requests, SamplingSettings(stop_ids=(), temperature=1.0), capacity)
    gap = _mean_gap(policy, requests, completions)
    if gap <= _ALLOWED_GAP[policy.model.precision.dtype]:
        return None
    return f"our log-probabilities differ from the model's own by {gap:.2g}"


@torch.no_grad()
def _mean_gap(policy: Policy, requests: list[Request], completions: list[Completion]) -> float:
    groups = [
        Group(TokenSequence.answering(request.ids, completion.ids))
        for request, completion in zip(requests, completions, strict=True)
    ]
    gaps = []
    for batch in policy.batches(groups, budget=sum(group.token_count for group in groups) * 2):
        in_order = dict.fromkeys(batch.group_of_label)
        sampled = np.concatenate([completions[group].logprobs for group in in_order])
        gaps.append(np.abs(policy.logprobs(batch).values.cpu().numpy() - sampled))
    return float(np.concatenate(gaps).mean())
