"""Token ids in, token ids out: the one sampler of generate.py, evaluation and objectives that sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from nibbletune.base.source import ModelSource
from nibbletune.io import console
from nibbletune.io.errors import blaming_the_model
from nibbletune.kernels import tiles
from nibbletune.memory.kv_cache import GenerationBytes, HostCache


class Request(NamedTuple):
    """A prompt to complete."""

    ids: list[int]  # Fewer than the model's context.
    max_new_tokens: int
    seed: int = 0


class Completion(NamedTuple):
    """What the model wrote, with its stop token if it wrote one."""

    ids: list[int]
    finish_reason: Literal["stop", "length"]


# Called after each token with a request and its new ids so far. True ends that completion.
StopCheck = Callable[[Request, list[int]], bool]


@dataclass(frozen=True)
class SamplingSettings:
    """How tokens are chosen, and where a completion ends. The default is greedy."""

    stop_ids: Sequence[int]
    stop_check: StopCheck | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    synced: bool = False  # Ranks that share one model keep running it until all have stopped.


class Sampler:
    """Completes prompts through transformers' `generate`, on the weights as they are held."""

    def __init__(self, module: Any, source: ModelSource, device: torch.device) -> None:
        self.module = module
        self.source = source
        self.device = device

    def generate(self, requests: list[Request], settings: SamplingSettings) -> list[Completion]:
        """Each completion is the one that its request would get alone."""
        context = self.source.context_length or 2**31
        requests = [
            each._replace(max_new_tokens=min(each.max_new_tokens, context - len(each.ids))) for each in requests
        ]
        # A batch runs until its last answer ends. A long prompt would run out of positions, or rescale everyone's.
        positions = min(context, self.source.unscaled_length or context)
        room = positions - max(request.max_new_tokens for request in requests)
        together = [index for index, request in enumerate(requests) if len(request.ids) <= room]
        batches = [together] if together else []
        batches += [[index] for index in range(len(requests)) if index not in together]

        completions: dict[int, Completion] = {}
        for batch in batches:
            with blaming_the_model(f"transformers cannot generate with {self.source.name}"):
                completed = self._generate_batch([requests[index] for index in batch], settings)
            completions.update(zip(batch, completed, strict=True))
        return [completions[index] for index in range(len(requests))]

    def _generate_batch(self, requests: list[Request], settings: SamplingSettings) -> list[Completion]:
        width = max(len(request.ids) for request in requests)
        max_new_tokens = max(request.max_new_tokens for request in requests)
        padding = settings.stop_ids[0]
        ids = [[padding] * (width - len(request.ids)) + request.ids for request in requests]
        mask = [[0] * (width - len(request.ids)) + [1] * len(request.ids) for request in requests]
        stopping = _Stopping(requests, settings, width)
        # The model's own settings would fill in whatever ours leave open.
        self.module.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens,
            repetition_penalty=settings.repetition_penalty,
            pad_token_id=padding,
            use_cache=True,
            prefill_chunk_size=self._prefill_chunk_size(len(requests), width),
            do_sample=False,
        )
        self.module.generate(
            input_ids=torch.tensor(ids, device=self.device),
            attention_mask=torch.tensor(mask, device=self.device),
            logits_processor=_seeded_drawing(requests, settings, self.device) if settings.temperature else None,
            stopping_criteria=[stopping],
            synced_gpus=settings.synced,
            **self._cache_arguments(len(requests), width + max_new_tokens),
        )
        return [stopping.finished[row] for row in range(len(requests))]

    def _prefill_chunk_size(self, rows: int, width: int) -> int | None:
        """The tokens of each prompt to read at once. None is all."""
        tile = tiles.TILE_TOKENS[self.device.type]
        anatomy = self.source.anatomy
        # Some rotary scales follow a chunk's length, and some recurrent layers go on from a cache only token by token.
        is_rescaled = width > (self.source.unscaled_length or width)
        can_go_on = anatomy.mixers == anatomy.delta_nets and self.module._supports_default_dynamic_cache()
        return max(2, tile // rows) if width > tile and can_go_on and not is_rescaled else None

    def _cache_arguments(self, rows: int, length: int) -> dict[str, HostCache]:
        """A cache in host memory, if the GPU cannot hold the keys and values. Otherwise transformers makes its own."""
        if self.device.type != "cuda" or not self.module._supports_default_dynamic_cache():
            return {}
        gpus = {parameter.device for parameter in self.module.parameters() if parameter.is_cuda}
        if len(gpus) != 1 or not GenerationBytes.of(self.source, rows, length, self.module.dtype).needs_host(
            self.device
        ):
            return {}
        console.notice("to fit the GPU, the context's keys and values are copied from host memory for every token.")
        return {"cache": HostCache(config=self.module.config)}


def _seeded_drawing(requests: list[Request], settings: SamplingSettings, device: torch.device) -> LogitsProcessorList:
    """Draws each row's token from a generator of its own, for greedy search to pick. transformers has one a batch."""
    generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]

    def draw(input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = zip(scores.softmax(-1), generators, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
        return torch.zeros_like(scores).scatter_(1, drawn, 1.0)

    processors = [TemperatureLogitsWarper(settings.temperature)]
    if settings.top_k:
        processors.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        processors.append(TopPLogitsWarper(settings.top_p))
    return LogitsProcessorList([*processors, draw])


class _Stopping:
    """A stopping criterion that ends each row at its own limit, and keeps its completion."""

    def __init__(self, requests: list[Request], settings: SamplingSettings, prompt_width: int) -> None:
        self.requests = requests
        self.settings = settings
        self.prompt_width = prompt_width
        self.finished: dict[int, Completion] = {}

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stop_check = self.settings.stop_check
        for row, ids in enumerate(input_ids[:, self.prompt_width :].tolist()):
            if row in self.finished:
                continue
            request = self.requests[row]
            if ids[-1] in self.settings.stop_ids or (stop_check and stop_check(request, ids)):
                self.finished[row] = Completion(ids, "stop")
            elif len(ids) == request.max_new_tokens:
                self.finished[row] = Completion(ids, "length")
        return torch.tensor([row in self.finished for row in range(len(self.requests))], device=input_ids.device)
