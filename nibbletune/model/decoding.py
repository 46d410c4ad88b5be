"""Answers from prompts, for generate.py and for evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria

from nibbletune.data.encoder import Encoder
from nibbletune.errors import UsageError
from nibbletune.model.base import Base

Agreement = Callable[
    [list[bool]], list[bool]
]  # From the answers that have stopped here, to those that stop on all ranks.


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    stopped: bool = False  # By itself or at a stop string, not at the length limit.


class Decoder:
    def __init__(
        self, base: Base, encoder: Encoder, device: torch.device, stop: Sequence[str] = (), **sampling: Any
    ) -> None:
        self.tokenizer, self.device, self.context = encoder.tokenizer, device, base.context_length
        self.stop_ids = list(dict.fromkeys([*encoder.stop_ids(), *base.eos_ids()]))
        self.stop_strings = [*encoder.stop_strings(), *stop]
        self.lead = encoder.renderer().lead
        self.sampling = sampling

    def answer(
        self,
        model: Any,
        prompts: list[list[int]],
        max_new_tokens: int,
        show: Callable[[str], None] | None = None,
        agree: Agreement | None = None,
    ) -> list[Answer]:
        """`show` gets the first answer's text as it becomes final."""
        width = max(map(len, prompts))
        if self.context and width >= self.context:
            raise UsageError(f"a prompt has {width:,} tokens and the model's context {self.context:,}. Shorten it.")
        padding = self.stop_ids[0]
        ids = torch.tensor([[padding] * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=self.device)
        watcher = _Watcher(self, width, len(prompts), show, agree)
        # The model's own settings would fill in whatever ours leave open, such as a repetition penalty.
        model.generation_config = GenerationConfig(
            max_new_tokens=min(max_new_tokens, (self.context or 2**31) - width),
            pad_token_id=padding,
            use_cache=True,
            **self.sampling,
        )
        model.generate(input_ids=ids, attention_mask=mask, stopping_criteria=[watcher], synced_gpus=False)
        watcher.show_up_to(len(watcher.answers[0].text))
        return watcher.answers

    def text(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode([i for i in ids if i not in self.stop_ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(self.lead)


class _Watcher(StoppingCriteria):
    """Decodes each answer as it grows, ends it at a stop token or string, and streams the first."""

    def __init__(
        self, decoder: Decoder, start: int, count: int, show: Callable[[str], None] | None, agree: Agreement | None
    ) -> None:
        self.decoder, self.start, self.show, self.shown, self.agree = decoder, start, show, 0, agree
        self.answers = [Answer() for _ in range(count)]

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        strings = self.decoder.stop_strings
        for answer, ids in zip(self.answers, input_ids[:, self.start :].tolist(), strict=True):
            if not answer.stopped:
                text = self.decoder.text(ids)
                ends = [text.index(string) for string in strings if string in text]
                answer.text, answer.tokens = text[: min(ends, default=None)], len(ids)
                answer.stopped = bool(ends) or ids[-1] in self.decoder.stop_ids
        # Hold back what may yet turn out to be a stop string, or the first bytes of a character.
        text = self.answers[0].text.rstrip("\ufffd")
        pending = [size for string in strings for size in range(1, len(string)) if text.endswith(string[:size])]
        self.show_up_to(len(text) - max(pending, default=0))
        stopped = [answer.stopped for answer in self.answers]
        return torch.tensor(self.agree(stopped) if self.agree else stopped, device=input_ids.device)

    def show_up_to(self, end: int) -> None:
        if self.show and end > self.shown:
            self.show(self.answers[0].text[self.shown : end])
            self.shown = end
