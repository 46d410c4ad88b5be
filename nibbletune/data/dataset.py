"""The training and held-out sets of a run."""

import hashlib
import itertools
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nibbletune.data import requests, splitting
from nibbletune.data.cache import TokenCache
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import REJECTED, SIDES, Group, TokenSequence
from nibbletune.data.packing import common_prefix
from nibbletune.data.requests import Request
from nibbletune.data.tokenization import Origin
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.runs.record import Conventions

IGNORED = -100


class Selection(NamedTuple):
    cache: TokenCache
    indices: np.ndarray

    def at_most(self, count: int | None, seed: int, conventions: Conventions) -> "Selection":
        """Of whole rows, so that the parts of one document stay together."""
        if not count:
            return self
        rows = self.cache.index["row"][self.indices]
        distinct = np.unique(rows)
        kept = splitting.sample(distinct, count, seed) if conventions.limits_by_sample else distinct[:count]
        return Selection(self.cache, self.indices[np.isin(rows, kept)])


class Dataset:
    """Groups, read from disk as they are needed."""

    def __init__(
        self, selections: list[Selection], train_on_inputs: bool, compares: bool, first_index: int = 0
    ) -> None:
        self.selections, self.train_on_inputs, self.compares = selections, train_on_inputs, compares
        self.caches, self.first_index = [selection.cache for selection in selections], first_index
        self.lengths, self._rejected = self.column("longest"), self.column("rejected")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Group:
        sequences = self._with_answer_marks(index)
        if self.train_on_inputs:
            # What sequences share is trained in the first. So is the token at which they part: it has one right value.
            shared = [0, *(common_prefix(first.ids, second.ids) + 1 for first, second in itertools.pairwise(sequences))]
            sequences = [
                sequence._replace(trained=sequence.trained | (np.arange(len(sequence.ids)) >= count))
                for sequence, count in zip(sequences, shared, strict=True)
            ]
        rejected = int(self._rejected[index])
        return Group(*sequences, is_separable=not self.compares, rejected=rejected, index=self.first_index + int(index))

    def with_side(self, side: int) -> np.ndarray:
        """The places of the groups that have a chosen answer, or a rejected one."""
        return np.flatnonzero(self._rejected if side == REJECTED else self._rejected < self.column("sequences"))

    def chosen(self, index: int) -> list[TokenSequence]:
        """With only their answers marked."""
        sequences = self._with_answer_marks(index)
        return sequences[: len(sequences) - self._rejected[index]]

    def last_chosen(self, index: int) -> TokenSequence:
        return self.chosen(index)[-1]

    def origin(self, index: int) -> Origin:
        cache, own = self._locate(index)
        return cache.origin(own)

    def _with_answer_marks(self, index: int) -> list[TokenSequence]:
        cache, own = self._locate(index)
        return cache.sequences(own)

    def _locate(self, index: int) -> tuple[TokenCache, int]:
        for cache, indices in self.selections:
            if index < len(indices):
                return cache, indices[index]
            index -= len(indices)
        raise IndexError(index)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([cache.index[name][indices] for cache, indices in self.selections])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("hash").data).hexdigest()

    def trained_tokens(self) -> int:
        return int((self.column("tokens") - 1 if self.train_on_inputs else self.column("answer_tokens")).sum())

    def dump(self, path: Path) -> None:
        if any(cache.source.holds(str(path)) for cache in self.caches):
            raise UsageError(f"--dump_examples would overwrite the data in {path}. Choose another.")
        with files.written_whole(path) as file:
            for index, row in enumerate(self.column("row")):
                group = self[index]
                for (ids, trained, _), side in zip(group.sequences, group.sides, strict=True):
                    line = {
                        "input_ids": ids.tolist(),
                        "labels": np.where(trained, ids, IGNORED).tolist(),
                        "row": int(row),
                    }
                    print(json.dumps(line | ({"side": SIDES[side]} if self.compares else {})), file=file)


class Data:
    def __init__(self, train_set: Dataset, eval_set: Dataset, default_chat: ChatFormat) -> None:
        self.train_set, self.eval_set = train_set, eval_set
        self.caches = list(dict.fromkeys(train_set.caches + eval_set.caches))
        # A job that trains nothing plans its memory with the rows that it evaluates.
        self.is_all_evaluated = train_set.selections is eval_set.selections
        self.variables = sum((cache.stats.variables for cache in train_set.caches), Counter[str]())
        # A row may bring its own layout and variables, or need none. The model is prompted as most of its rows were.
        prompt_type, _ = self.caches[0].stats.prompt_types.most_common(1)[0]
        prompted = sum(cache.stats.prompt_types.total() - cache.stats.counts["whole"] for cache in train_set.caches)
        usual = dict(json.loads(setting) for setting, count in self.variables.items() if count > prompted / 2)
        if (switches := train_set.column("thinking")).any():
            usual |= default_chat.renderer(prompt_type).template.switch(bool(switches.sum() > 0))
        asked = default_chat.settings
        has_prompts = self.rows_with("whole") < sum(cache.stats.prompt_types.total() for cache in self.caches)
        self.chat = default_chat.variant(
            prompt_type=prompt_type,
            system_prompt=asked.system_prompt if has_prompts else None,
            variables=asked.variables | {name: value for name, value in usual.items() if value is not None},
        )

    def __len__(self) -> int:
        return len(self.train_set) + len(self.eval_set)

    def unrelated_to(self, group: Group) -> Group:
        """A group of the same set with another prompt, if a few tries find one. It is always the same group."""
        dataset = self.train_set if group.index < len(self.train_set) else self.eval_set
        others = (dataset[index] for index in np.random.default_rng(group.index).integers(len(dataset), size=16))
        return next((other for other in others if not np.array_equal(other.prompt(), group.prompt())), group)

    def rows_with(self, feature: str) -> int:
        return sum(cache.stats.counts[feature] for cache in self.caches)

    def held_out_in_training(self) -> int:
        """How many held-out examples have a prompt that is trained."""
        return int(np.isin(self.eval_set.column("prompt"), self.train_set.column("prompt")).sum())

    def thinking_rows(self) -> int:
        return int((self.train_set.column("thinking") > 0).sum())

    def answer_tokens(self) -> int | None:
        """A length that nine in ten rows' answers stay within. None if most rows are texts, or many are cut."""
        is_texts = self.chat.settings.prompt_type == "raw" and self.rows_with("whole")
        if is_texts or self.rows_with("cut") > self.rows_with("read") / 10:
            return None
        return int(np.quantile(self.train_set.column("answer_tokens"), 0.9, method="higher"))

    def requests(self) -> list[Request]:
        """Some of the prompts, with the ids that a server has to build for them."""
        chosen = [Request(**each) for cache in self.train_set.caches for each in cache.stats.requests]
        return requests.tokenized(chosen, self.chat)

    def fingerprint(self) -> str:
        return files.digest([self.train_set.fingerprint(), self.eval_set.fingerprint()])
