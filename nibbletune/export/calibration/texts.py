"""The tokens that quantizing goes by: some of the run's rows, and built-in general text for all that those lack."""

from importlib import resources
from typing import NamedTuple

import numpy as np

from nibbletune.data import packing
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.messages import Conversation
from nibbletune.data.packing import Batch
from nibbletune.export.rows import Missing, Rows
from nibbletune.io import console
from nibbletune.io.errors import BadRow
from nibbletune.kernels.fast_path import Optimization
from nibbletune.pictures.gallery import Gallery

ROW_TOKENS = 8192


class Calibration(NamedTuple):
    """Token ids, and how they may be laid out."""

    sequences: list[np.ndarray]
    optimizations: set[Optimization]
    description: str
    gallery: Gallery | None = None  # It has the sequences' pictures.

    @classmethod
    def of(cls, rows: Rows, location: str | None) -> "Calibration":
        """`location` names other rows than the run's own."""
        job = rows.job
        context = job.source.context_length
        general = [ids[:context] for ids in _general_texts(job.chat)]
        dataset = rows.named(location) if location else _training_set(rows)
        if dataset is None:
            return cls(general, rows.optimizations, "general text")
        own = [group.sequences[0].ids for group in rows.sample(dataset, ROW_TOKENS)]
        whose = f"of {location}" if location else "of the run"
        description = f"{console.counted(len(own), 'row')} {whose}, and general text"
        return cls(own + general, rows.optimizations, description, job.chat.gallery)

    def batch(self) -> Batch:
        """All tokens as labels, with no padding, which would count as inputs."""
        packs = Optimization.PACKING in self.optimizations
        sequences = self.sequences if packs else self._windows()
        groups = [Group(TokenSequence(ids, np.ones(len(ids), bool))) for ids in sequences]
        budget = sum(map(len, sequences))
        shares = Optimization.PREFIXES in self.optimizations
        (batch,) = packing.pack(groups, budget, share=shares) if packs else packing.pad(groups, budget)
        batch.label_at = np.unique(batch.label_at)  # A shared prompt counts once.
        return batch

    def _windows(self) -> list[np.ndarray]:
        """The sequences end to end, in pieces as long as the longest."""
        ids = np.concatenate(self.sequences)
        length = max(map(len, self.sequences))
        return list(ids[: len(ids) // length * length].reshape(-1, length))


def _training_set(rows: Rows) -> Dataset | None:
    if isinstance(rows.training_set, Missing):
        console.notice(
            f"{rows.training_set.reason}, so quantizing goes by general text alone. "
            "With rows like the task's in --calibration_data, it keeps more of the fine-tune."
        )
        return None
    return rows.training_set


def _general_texts(chat: ChatFormat) -> list[np.ndarray]:
    """Those that begin with a request are a chat in the trained format, if that can be had. The rest are documents."""
    content = resources.files(__package__).joinpath("general_text.txt").read_text(encoding="utf-8")
    chat = chat.variant(system_prompt=None)
    texts = []
    for text in content.strip().split("\n====\n"):
        request, _, answer = text.partition("\n----\n")
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
        try:
            spans = list(chat.example(Conversation(turns)) if answer else chat.document(Conversation([], text=text)))
        except BadRow:
            spans = list(chat.document(Conversation([], text=f"{request}\n\n{answer}")))
        texts.append(np.array([token for span in spans for token in span.ids], np.int32))
    return texts
