"""The training and held-out sets of a run."""

import hashlib
import itertools
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nibbletune.data import requests, splitting
from nibbletune.data.cache import TokenCache
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import REJECTED, SIDES, Group, RowKind, TokenSequence
from nibbletune.data.notes import Note
from nibbletune.data.origin import Origin
from nibbletune.data.packing import common_prefix
from nibbletune.data.requests import Request
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.pictures import tokens
from nibbletune.pictures.gallery import Picture
from nibbletune.runs.record import Conventions

IGNORED = -100  # The label of a token that is not trained, as transformers has it.
_TRIES_FOR_ANOTHER_PROMPT = 16


class Selection(NamedTuple):
    """Some of a cache's groups."""

    cache: TokenCache
    indices: np.ndarray

    @classmethod
    def all_of(cls, cache: TokenCache) -> "Selection":
        return cls(cache, np.arange(len(cache.index)))

    def at_most(self, count: int | None, seed: int, conventions: Conventions) -> "Selection":
        """The groups of at most `count` rows. Rows are counted so that the parts of one document stay together."""
        if not count:
            return self
        rows = self.cache.index["row"][self.indices]
        distinct = np.unique(rows)
        kept = splitting.sample(distinct, count, seed) if conventions.limits_by_sample else distinct[:count]
        return Selection(self.cache, self.indices[np.isin(rows, kept)])


class Dataset:
    """Groups, read from disk as they are needed."""

    def __init__(
        self,
        selections: list[Selection],
        train_on_inputs: bool,
        kind: RowKind,
        column_names: list[str],
        first_index: int = 0,
    ) -> None:
        self.selections = selections
        self.train_on_inputs = train_on_inputs
        self.kind = kind
        self.compares = kind.compares
        self.holds_prompts = kind.is_prompt  # Its groups have no labels.
        self.column_names = column_names  # Of all the job's rows, where functions will ask for them.
        self.first_index = first_index  # The `index` of its first group, among all the groups of the run.
        self.caches = [selection.cache for selection in selections]
        self.lengths = self.column("longest")
        self._rejected = self.column("rejected")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Group:
        sequences = self._with_answer_marks(index)
        if self.train_on_inputs:
            sequences = _with_inputs_trained(sequences)
        rejected = int(self._rejected[index])
        return Group(*sequences, is_separable=not self.compares, rejected=rejected, index=self.first_index + int(index))

    def with_side(self, side: int) -> np.ndarray:
        """The places of the groups that have a chosen answer, or a rejected one."""
        if side == REJECTED:
            return np.flatnonzero(self._rejected)
        return np.flatnonzero(self._rejected < self.column("sequences"))

    def chosen(self, index: int) -> list[TokenSequence]:
        """A group's sequences on the chosen side, with only their answers marked as trained."""
        sequences = self._with_answer_marks(index)
        return sequences[: len(sequences) - self._rejected[index]]

    def last_chosen(self, index: int) -> TokenSequence:
        return self.chosen(index)[-1]

    def origin(self, index: int) -> Origin:
        """A column that only other rows have is None in it, as in a `datasets.Dataset`."""
        cache, index_in_cache = self._locate(index)
        origin = cache.origin(index_in_cache)
        columns = {**dict.fromkeys(self.column_names), **origin.content.columns}
        return origin._replace(content=origin.content._replace(columns=columns))

    def _with_answer_marks(self, index: int) -> list[TokenSequence]:
        cache, index_in_cache = self._locate(index)
        return cache.sequences(index_in_cache)

    def _locate(self, index: int) -> tuple[TokenCache, int]:
        for cache, indices in self.selections:
            if index < len(indices):
                return cache, indices[index]
            index -= len(indices)
        raise IndexError(index)

    def column(self, name: str) -> np.ndarray:
        """One field of the cache's `INDEX`, for each group."""
        return np.concatenate([cache.index[name][indices] for cache, indices in self.selections])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("hash").data).hexdigest()

    def trained_tokens(self) -> int:
        if self.train_on_inputs:
            texts = self.column("tokens") - self.column("picture_tokens") // self.column("sequences")
            return int((texts - 1).sum())  # Nothing predicts the first token.
        return int(self.column("answer_tokens").sum())

    def picture_keys(self) -> list[int]:
        with_pictures = np.flatnonzero(self.column("picture_tokens")).tolist()
        return list(dict.fromkeys(key for index in with_pictures for key in self[index].picture_keys()))

    def dump(self, path: Path, chat: ChatFormat) -> None:
        """Write each sequence as a line of JSON, for --dump_examples."""
        if any(cache.source.holds(str(path)) for cache in self.caches):
            raise UsageError(f"--dump_examples would overwrite the data in {path}. Choose another.")
        with files.written_whole(path) as file:
            for index, row in enumerate(self.column("row")):
                group = self[index]
                for sequence, side in zip(group.sequences, group.sides, strict=True):
                    line = {
                        "input_ids": chat.with_placeholders(sequence.ids),
                        "labels": np.where(sequence.trained, sequence.ids, IGNORED).tolist(),
                        "row": int(row),
                    }
                    if tokens.count_in(sequence.ids):
                        line["images"] = self.origin(index).pictures
                    if self.compares:
                        line["side"] = SIDES[side]
                    print(json.dumps(line), file=file)


def _with_inputs_trained(sequences: list[TokenSequence]) -> list[TokenSequence]:
    """What sequences share is trained in the first. So is the token at which they part: it has one right value."""
    starts = [0, *(common_prefix(first.ids, second.ids) + 1 for first, second in itertools.pairwise(sequences))]
    return [
        sequence._replace(trained=sequence.trained | ((np.arange(len(sequence.ids)) >= start) & (sequence.ids >= 0)))
        for sequence, start in zip(sequences, starts, strict=True)
    ]


class Data:
    """A job's training and held-out sets, and in `chat` the format that the trained model is to be prompted in."""

    def __init__(self, train_set: Dataset, eval_set: Dataset, default_chat: ChatFormat) -> None:
        self.train_set = train_set
        self.eval_set = eval_set
        self.caches = list(dict.fromkeys(train_set.caches + eval_set.caches))
        # A job that trains nothing plans its memory with the rows that it evaluates.
        self.is_all_evaluated = train_set.selections is eval_set.selections
        self.variables = sum((cache.stats.variables for cache in train_set.caches), Counter[str]())
        self.chat = self._usual_format(default_chat)

    def _usual_format(self, default_chat: ChatFormat) -> ChatFormat:
        """The format of most rows. A row may bring its own layout and variables, or need none."""
        defaults = default_chat.settings
        prompt_type, _ = self.caches[0].stats.prompt_types.most_common(1)[0]
        has_prompts = _templated_rows(self.caches) > 0
        return default_chat.variant(
            prompt_type=prompt_type,
            system_prompt=defaults.system_prompt if has_prompts else None,
            variables=defaults.variables | self._usual_variables(default_chat, prompt_type),
        )

    def _usual_variables(self, default_chat: ChatFormat, prompt_type: str) -> dict[str, Any]:
        """The template's variables that most training rows agree on."""
        rows = _templated_rows(self.train_set.caches)
        usual = dict(json.loads(setting) for setting, count in self.variables.items() if count > rows / 2)
        switches = self.train_set.column("thinking")
        if switches.any():
            mostly_thinks = bool(switches.sum() > 0)
            usual |= default_chat.renderer(prompt_type).template.switch(mostly_thinks)
        return {name: value for name, value in usual.items() if value is not None}

    def __len__(self) -> int:
        return len(self.train_set) + len(self.eval_set)

    @cached_property
    def pictures(self) -> list[Picture]:
        """Those of both sets, each once."""
        keys = dict.fromkeys(self.train_set.picture_keys() + self.eval_set.picture_keys())
        gallery = self.chat.gallery
        return [gallery.pictures[key] for key in keys] if gallery else []

    def origin_of(self, group: Group) -> Origin:
        dataset = self._set_of(group)
        return dataset.origin(group.index - dataset.first_index)

    def _set_of(self, group: Group) -> Dataset:
        return self.train_set if group.index < len(self.train_set) else self.eval_set

    def unrelated_to(self, group: Group) -> Group:
        """A group of the same set with another prompt, if a few tries find one. It is always the same group.

        It comes from anywhere in the set, since neighbouring rows often share a prompt.
        """
        dataset = self._set_of(group)
        for index in np.random.default_rng(group.index).integers(len(dataset), size=_TRIES_FOR_ANOTHER_PROMPT):
            other = dataset[index]
            if not np.array_equal(other.prompt(), group.prompt()):
                return other
        return group

    def rows_with(self, note: str) -> int:
        """How many rows of all sources have this `Note`."""
        return sum(cache.stats.counts[note] for cache in self.caches)

    def held_out_in_training(self) -> int:
        """How many held-out examples have a prompt that is trained."""
        return int(np.isin(self.eval_set.column("prompt"), self.train_set.column("prompt")).sum())

    def thinking_rows(self) -> int:
        return int((self.train_set.column("thinking") > 0).sum())

    def answer_tokens(self) -> int | None:
        """A length that nine in ten rows' answers stay within. None if they are not known, or many are cut."""
        is_texts = self.chat.settings.prompt_type == "raw" and self.rows_with(Note.WHOLE)
        if is_texts or self.train_set.holds_prompts or self.rows_with(Note.CUT) > self.rows_with(Note.READ) / 10:
            return None
        return int(np.quantile(self.train_set.column("answer_tokens"), 0.9, method="higher"))

    def requests(self) -> list[Request]:
        """Some of the prompts, with the ids that a server has to build for them."""
        chosen = [Request(**fields) for cache in self.train_set.caches for fields in cache.stats.requests]
        return requests.tokenized(chosen, self.chat)

    def fingerprint(self) -> str:
        return files.digest([self.train_set.fingerprint(), self.eval_set.fingerprint()])


def _templated_rows(caches: list[TokenCache]) -> int:
    """How many rows went through a template, and were not trained whole."""
    return sum(cache.stats.prompt_types.total() - cache.stats.counts[Note.WHOLE] for cache in caches)
