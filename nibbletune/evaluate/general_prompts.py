"""Built-in prompts on everyday subjects, far from any one task. They show what a fine-tune has forgotten."""

import json
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from nibbletune.config.options import TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.sampling.requests import Request

ANSWER_TOKENS = 32
_CANDIDATES = 32  # Kept at each token of an answer.


class GeneralPrompt(NamedTuple):
    """One prompt, in the run's format."""

    text: str
    ids: list[int]


class GeneralPrompts(NamedTuple):
    """Two sets with no prompt in common, so that the remedy is not trained on what measures it."""

    measured: list[GeneralPrompt]  # For `general_kl` and the report.
    trained: list[GeneralPrompt]  # For --general_kl_weight.

    @classmethod
    def of(cls, config: TrainConfig, chat: ChatFormat, context_length: int | None) -> "GeneralPrompts":
        """Each is empty if the job has no use for it."""
        trains = config.training.do_train
        is_measured = config.evaluation.do_eval and (trains or config.adapter.lora_weights)
        is_trained = trains and config.training.general_kl_weight
        texts = built_in()
        chat = chat.variant(system_prompt=None)  # The task's own would ask for the task's answers.
        try:
            measured = _tokenized(texts["measured"], chat, context_length) if is_measured else []
            trained = _tokenized(texts["trained"], chat, context_length) if is_trained else []
        except BadRow as fault:
            if is_trained:
                raise UsageError(f"--general_kl_weight cannot ask its prompts: {fault}. Leave it out.") from None
            console.notice(f"general_kl is not measured, since its prompts cannot be asked: {fault}.")
            return cls([], [])
        return cls(measured, trained)


def requests_for(prompts: Sequence[GeneralPrompt]) -> list[Request]:
    return [Request(prompt.ids, ANSWER_TOKENS, top_logprobs=_CANDIDATES) for prompt in prompts]


def built_in() -> dict[str, list[str]]:
    return json.loads(resources.files(__package__).joinpath("general_prompts.json").read_bytes())


def _tokenized(texts: list[str], chat: ChatFormat, context_length: int | None) -> list[GeneralPrompt]:
    prompts = [GeneralPrompt(text, chat.prompt(Conversation([{"role": "user", "content": text}]))) for text in texts]
    fitting = [prompt for prompt in prompts if not context_length or len(prompt.ids) < context_length]
    if not fitting:
        raise BadRow("they fill the model's context")
    return fitting
