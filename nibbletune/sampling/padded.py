"""Completions through transformers' `generate`, in padded batches. It is slower than our loop, and runs any model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from nibbletune.devices.copies import on_device_of
from nibbletune.io import console
from nibbletune.io.errors import blaming_the_model
from nibbletune.memory.kv_cache import HostCache
from nibbletune.model.adapted import AdaptedModel
from nibbletune.sampling.demand import padded_bytes, padded_length, prefill_chunk_size
from nibbletune.sampling.drafts import Draft, extend
from nibbletune.sampling.requests import Capacity, OnCompletion, Request, SamplingSettings
from nibbletune.vision.sight import Sight


class PaddedBatches:
    """Runs each batch until its last row has ended."""

    def __init__(self, model: AdaptedModel, device: torch.device, capacity: Capacity, sight: Sight | None) -> None:
        self.model = model
        self.module: Any = model.module
        self.source = model.source
        self.device = device
        self.capacity = capacity
        self.sight = sight

    def complete(self, drafts: list[Draft], settings: SamplingSettings, on_completion: OnCompletion) -> None:
        rows = self.capacity.rows
        for start in range(0, len(drafts), rows):
            for batch in self._batches(drafts[start : start + rows]):
                with blaming_the_model(f"transformers cannot generate with {self.source.name}"):
                    self._generate(batch, settings)
                for draft in batch:
                    assert draft.completion
                    on_completion(draft.index, draft.completion)

    def _batches(self, drafts: list[Draft]) -> list[list[Draft]]:
        """The drafts in batches that fit, by their lengths. Usually that is one batch."""
        shortest, *others = sorted(drafts, key=lambda draft: draft.length)
        batches = [[shortest]]
        for draft in others:
            if self._can_run_together([*batches[-1], draft]):
                batches[-1].append(draft)
            else:
                batches.append([draft])
        return batches

    def _can_run_together(self, drafts: list[Draft]) -> bool:
        requests = [draft.request for draft in drafts]
        length = padded_length(requests)
        context = self.source.context_length or length
        if length > min(context, self.source.unscaled_length or context):
            return False  # A long prompt would run out of positions as the others go on, or rescale everyone's.
        return sum(padded_bytes(self.model, requests, self.device)) <= self.capacity.spare_bytes

    def _generate(self, drafts: list[Draft], settings: SamplingSettings) -> None:
        requests = [draft.request for draft in drafts]
        prompts = [request.ids for request in requests]
        width = max(map(len, prompts))
        max_new_tokens = max(request.max_new_tokens for request in requests)
        padding = settings.stop_ids[0]
        ids = np.array([[padding] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        inputs = {"input_ids": torch.tensor(ids, device=self.device)}
        if self.sight and any(request.has_pictures for request in requests):
            inputs = self.sight.inputs_of_rows(ids, mask)

        def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Scores under which greedy search takes the tokens of our own choice."""
            going_on = [row for row, draft in enumerate(drafts) if not draft.completion]
            rows = on_device_of(logits, going_on)
            tokens = extend([drafts[row] for row in going_on], logits[rows], settings)
            return torch.zeros_like(logits).index_put_((rows, tokens), logits.new_ones(()))

        def have_ended(input_ids: Tensor, scores: Any, **unused: Any) -> Tensor:
            return on_device_of(input_ids, [draft.completion is not None for draft in drafts])

        # The model's own settings would fill in whatever ours leave open.
        self.module.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens,
            pad_token_id=padding,
            use_cache=True,
            prefill_chunk_size=prefill_chunk_size(self.model, requests, self.device),
            do_sample=False,
        )
        self.module.generate(
            **inputs,
            attention_mask=torch.tensor(mask, device=self.device),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=[have_ended],
            synced_gpus=False,  # `Sharding.run_alone` keeps the ranks in step.
            **self._cache_arguments(requests),
        )

    def _cache_arguments(self, requests: list[Request]) -> dict[str, HostCache]:
        """A cache in host memory, if the GPU cannot hold the keys and values. Otherwise transformers makes its own."""
        if self.device.type != "cuda" or not self.module._supports_default_dynamic_cache():
            return {}
        gpus = {parameter.device for parameter in self.module.parameters() if parameter.is_cuda}
        if len(gpus) != 1 or not padded_bytes(self.model, requests, self.device).needs_host(self.device):
            return {}
        console.notice("to fit the GPU, the context's keys and values are copied from host memory for every token.")
        return {"cache": HostCache(config=self.module.config)}
