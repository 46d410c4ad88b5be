"""A small record of how a model behaves, taken when training ends, for the export to be measured against.

It holds the likeliest tokens' log-probabilities on built-in texts: never on the user's, as run folders get uploaded.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nibbletune.base.tensor_files import TensorFile
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel

_TOP_TOKENS = 256
_MAX_TOKENS = 96
_TEXTS = (
    ("Why does ice float on water?", "Water expands as it freezes, so ice is less dense than the liquid around it."),
    ("A shelf holds 4 boxes of 12 eggs. How many eggs is that?", "There are 4 * 12 = 48 eggs on the shelf."),
    ("Write a Python function that doubles a number.", "def double(x):\n    return 2 * x"),
    ("Please move my meeting with Ana to Friday at 10.", '{"action": "move", "with": "Ana", "day": "Friday"}'),
)


@dataclass
class Probe:
    input_ids: Tensor
    attention_mask: Tensor
    top_ids: Tensor  # (positions, top), the trained model's likeliest first.
    trained: Tensor  # Log-probabilities of those tokens,
    untuned: Tensor  # and the same with the adapter off.

    @classmethod
    def take(cls, model: AdaptedModel, chat: ChatFormat, device: torch.device) -> "Probe":
        system = [{"role": "system", "content": "Be helpful."}] if chat.settings.system_prompt else []
        turns = ([*system, {"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in _TEXTS)
        texts = [[token for span in chat.example(Conversation(messages)) for token in span.ids] for messages in turns]
        limit = min(_MAX_TOKENS, model.source.context_length or _MAX_TOKENS)
        rows = [torch.tensor(ids[:1] + ids[1:][1 - limit :]) for ids in texts]
        input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        everything = _log_probabilities(model.module, input_ids, mask, device)
        trained, top_ids = everything.topk(min(_TOP_TOKENS, everything.shape[1]))
        with model.peft.disable_adapter():
            untuned = _log_probabilities(model.module, input_ids, mask, device).gather(1, top_ids)
        return cls(input_ids, mask, top_ids, trained, untuned)

    @classmethod
    def load(cls, path: Path) -> "Probe":
        file = TensorFile(path)
        if set(file.names) != {item.name for item in fields(cls)}:
            raise UsageError(f"{path} is no record of a model's outputs. Restore it, or delete it.")
        return cls(**{name: file.read(name) for name in file.names})

    def save(self, path: Path) -> None:
        with files.staged(path) as staging:
            save_file(vars(self), staging)

    def measure(self, model: Any, device: torch.device) -> tuple[Tensor, float]:
        """Another model's log-probabilities of the same tokens, and how often its likeliest is the trained model's."""
        everything = _log_probabilities(model, self.input_ids, self.attention_mask, device)
        return everything.gather(1, self.top_ids), float((everything.argmax(1) == self.top_ids[:, 0]).float().mean())


def divergences(reference: Tensor, other: Tensor) -> Tensor:
    """KL divergence at each position, with all unlisted tokens as one outcome: a lower bound on the full figure."""
    p, q = (torch.cat([x, (1 - x.sum(1, keepdim=True))], 1) for x in (reference.double().exp(), other.double().exp()))
    floor = torch.full_like(p[0], 1e-300)
    floor[-1] = 1e-5  # Below this, the remainder is float32's rounding.
    p, q = p.maximum(floor), q.maximum(floor)
    return (p * (p / q).log() - p + q).sum(1)


@torch.no_grad()
def _log_probabilities(model: Any, input_ids: Tensor, mask: Tensor, device: torch.device) -> Tensor:
    logits = model(input_ids=input_ids.to(device), attention_mask=mask.to(device), use_cache=False).logits
    return logits.cpu()[mask.bool()].float().log_softmax(1)
