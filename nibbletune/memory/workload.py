"""What an objective needs memory for, beside a backward pass over the data's rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.memory.activations import forward_bytes_per_token
from nibbletune.memory.kv_cache import SAMPLED_ROWS_AT_ONCE, Footprint
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.weights import WeightSizes
from nibbletune.model.adapted import AdaptedModel
from nibbletune.pictures.gallery import Picture


class Sampling(NamedTuple):
    """The completions that each prompt gets."""

    group_size: int
    max_tokens: int
    cutoff_len: int | None  # Of a prompt and a completion together.

    def room_after(self, prompt_tokens: int) -> int:
        """The most tokens that a completion of such a prompt may have."""
        return min(self.max_tokens, self.cutoff_len - prompt_tokens) if self.cutoff_len else self.max_tokens

    def at_full_length(self, row: Group) -> Group:
        """The largest group that the row can give: its completions differ from their first token, and none stops."""
        prompt = row.prompt().tolist()
        room = self.room_after(len(prompt))
        completions = (TokenSequence.answering(prompt, [number] * room) for number in range(self.group_size))
        return Group(*completions, is_separable=True, index=row.index)


class EvaluationSize(NamedTuple):
    """A rank's share of an evaluation."""

    scored_tokens: int = 0
    answering_bytes: int = 0  # For the tokens of held-out and general prompts, where memory allows.


class Workload(NamedTuple):
    """The default has nothing but the rows."""

    has_reference: bool = False  # A frozen copy of the adapter.
    sampling: Sampling | None = None
    teacher: AdaptedModel | None = None
    pictures: Sequence[Picture] = ()
    evaluation: EvaluationSize = EvaluationSize()

    def trained_for(self, row: Group) -> Group:
        return self.sampling.at_full_length(row) if self.sampling else row


class KeysAndValues(NamedTuple):
    """Those of the completions that a rank samples at once, at their full length."""

    completions: int
    bytes: int

    @classmethod
    def within(
        cls,
        room: float,
        sampling: Sampling,
        model: AdaptedModel,
        prompts: int,
        prompt_tokens: int,
        device: torch.device,
    ) -> "KeysAndValues":
        """Of as many of these prompts' completions as `room` holds, and at least of one."""
        per_token, per_row = Footprint.expected(model.anatomy, model.precision.dtype)

        def of(completions: int) -> KeysAndValues:
            tokens = math.ceil(completions / sampling.group_size) * prompt_tokens + completions * sampling.max_tokens
            tokens = min(tokens, completions * (sampling.cutoff_len or tokens))
            return cls(completions, tokens * per_token + completions * per_row)

        most = min(prompts * sampling.group_size, SAMPLED_ROWS_AT_ONCE[device.type])
        return next((size for size in map(of, range(most, 1, -1)) if size.bytes <= room), of(1))


class TeacherSizes:
    """The bytes that a teacher takes on one device. It runs before the student does, and leaves its hidden states."""

    def __init__(self, teacher: AdaptedModel, devices: list[torch.device], labels_per_step: int) -> None:
        anatomy = teacher.anatomy
        itemsize = teacher.precision.dtype.itemsize
        self._weights = WeightSizes(teacher, devices)
        self._hidden_states = labels_per_step * anatomy.hidden_size * itemsize
        self._working_per_token = forward_bytes_per_token(anatomy, teacher.precision.dtype)

    def beside(self, students_activations: int, micro_batch_tokens: int, shards: int) -> int:
        working = self._weights.dequantizing_bytes + micro_batch_tokens * self._working_per_token
        weights = self._weights.on_device(MemoryPlan(micro_batch_tokens), shards)
        return int(weights + self._hidden_states + max(0, working - students_activations))
