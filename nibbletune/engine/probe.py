"""A small record of how a model behaves, taken when training ends, for the export to be measured against.

It holds the likeliest tokens' log-probabilities on built-in texts: never on the user's, as run folders get uploaded.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from nibbletune.base.tensor_files import TensorFile
from nibbletune.data.chat.format import UNLIMITED, ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel
from nibbletune.pictures import marks, sample
from nibbletune.vision.sight import Sight

TOP_TOKENS = 256
_MAX_TOKENS = 96
_LEAST_PROBABILITY = 1e-300
_LEAST_REMAINDER = 1e-5  # Below this, what the listed tokens leave over is float32's rounding.
_TEXTS = (
    ("Why does ice float on water?", "Water expands as it freezes, so ice is less dense than the liquid around it."),
    ("A shelf holds 4 boxes of 12 eggs. How many eggs is that?", "There are 4 * 12 = 48 eggs on the shelf."),
    ("Write a Python function that doubles a number.", "def double(x):\n    return 2 * x"),
    ("Please move my meeting with Ana to Friday at 10.", '{"action": "move", "with": "Ana", "day": "Friday"}'),
)


@dataclass
class Probe:
    """The built-in texts, and what the trained model made of each of their positions."""

    input_ids: Tensor  # The last row has the built-in picture, if the run had pictures.
    attention_mask: Tensor
    top_ids: Tensor  # (positions, top), the trained model's likeliest first.
    trained: Tensor  # Log-probabilities of those tokens,
    untuned: Tensor  # and the same with the adapter off.

    @classmethod
    def take(cls, model: AdaptedModel, chat: ChatFormat, device: torch.device, sight: Sight | None = None) -> "Probe":
        limit = min(_MAX_TOKENS, model.source.context_length or _MAX_TOKENS)
        rows = [_tokenized(chat, question, answer, limit) for question, answer in _TEXTS]
        if sight:
            question = marks.mark(str(sight.gallery.built_in().key)) + sample.QUESTION
            rows.append(_tokenized(chat, question, sample.ANSWER, UNLIMITED))
        input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)

        logprobs = _log_probabilities(model.module, input_ids, mask, device, sight)
        trained, top_ids = logprobs.topk(min(TOP_TOKENS, logprobs.shape[1]))
        with model.peft.disable_adapter():
            untuned = _log_probabilities(model.module, input_ids, mask, device, sight).gather(1, top_ids)
        return cls(input_ids, mask, top_ids, trained, untuned)

    @classmethod
    def load(cls, path: Path) -> "Probe":
        file = TensorFile(path)
        if set(file.names) != {field.name for field in fields(cls)}:
            raise UsageError(f"{path} is no record of a model's outputs. Restore it, or delete it.")
        return cls(**{name: file.read(name) for name in file.names})

    def save(self, path: Path) -> None:
        with files.staged(path) as staging:
            save_file(vars(self), staging)

    @property
    def has_picture(self) -> bool:
        return bool((self.input_ids < 0).any())

    def measure(self, model: Any, device: torch.device, sight: Sight | None = None) -> tuple[Tensor, float]:
        """Another model's log-probabilities of the same tokens, and how often its likeliest is the trained model's."""
        logprobs = _log_probabilities(model, self.input_ids, self.attention_mask, device, sight)
        agrees = logprobs.argmax(1) == self.top_ids[:, 0]
        return logprobs.gather(1, self.top_ids), float(agrees.float().mean())


def divergences(reference: Tensor, other: Tensor) -> Tensor:
    """KL divergence at each position, with all unlisted tokens as one outcome: a lower bound on the full figure."""
    p = _with_remainder(reference)
    q = _with_remainder(other)
    return (p * (p / q).log() - p + q).sum(1)


def _with_remainder(logprobs: Tensor) -> Tensor:
    """The listed tokens' probabilities, and that of all the others in a last column. None is zero."""
    listed = logprobs.double().exp()
    remainder = 1 - listed.sum(1, keepdim=True)
    return torch.cat([listed.clamp(min=_LEAST_PROBABILITY), remainder.clamp(min=_LEAST_REMAINDER)], 1)


def _tokenized(chat: ChatFormat, question: str, answer: str, limit: int) -> Tensor:
    """One exchange. If it has more than `limit` tokens, it keeps its first token and its end."""
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    if chat.settings.system_prompt:
        messages.insert(0, {"role": "system", "content": "Be helpful."})
    ids = [token for span in chat.example(Conversation(messages)) for token in span.ids]
    return torch.tensor(ids[:1] + ids[1:][1 - limit :])


@torch.no_grad()
def _log_probabilities(
    model: Any, input_ids: Tensor, mask: Tensor, device: torch.device, sight: Sight | None
) -> Tensor:
    """At every token of the texts, and at those after the picture."""
    has_picture = (input_ids < 0).any(1)
    width = int(mask[~has_picture].sum(1).max())
    ids, is_token = input_ids[~has_picture, :width], mask[~has_picture, :width]
    logits = model(input_ids=ids.to(device), attention_mask=is_token.to(device), use_cache=False).logits
    kept = [logits.cpu()[is_token.bool()]]
    if sight and has_picture.any():
        kept.append(_logits_after_picture(model, input_ids[-1, mask[-1].bool()].numpy(), sight).cpu())
    return torch.cat(kept).float().log_softmax(1)


def _logits_after_picture(model: Any, ids: np.ndarray, sight: Sight) -> Tensor:
    inputs = sight.inputs_of_rows(ids[None])
    mask = torch.ones_like(inputs["input_ids"])
    count = len(ids) - 1 - int(np.flatnonzero(ids < 0)[-1])
    return model(**inputs, attention_mask=mask, use_cache=False, logits_to_keep=count).logits[0]
