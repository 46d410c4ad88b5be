"""The training and held-out examples of a run: sources tokenized, split, limited and mixed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nibbletune import console, files
from nibbletune.data import sources
from nibbletune.data.encoder import Encoder
from nibbletune.data.store import Store, tokenize
from nibbletune.errors import UsageError
from nibbletune.options import TrainOptions

IGNORED = -100
_DEFAULT_HELD_OUT_ROWS = 128
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


class Example(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # True where the token is a label. The first token has nothing before it, and never counts.


class Examples:
    """Chosen examples of some stores, read from disk as they are needed."""

    def __init__(self, parts: list[tuple[Store, np.ndarray]], train_on_inputs: bool) -> None:
        self.parts, self.train_on_inputs = parts, train_on_inputs
        self.lengths = self.column("length")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        ids, is_answer = self.with_answer_marks(index)
        return Example(ids, np.ones_like(is_answer) if self.train_on_inputs else is_answer)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def with_answer_marks(self, index: int) -> Example:
        for store, chosen in self.parts:
            if index < len(chosen):
                record = store.index[chosen[index]]
                window = slice(record["start"], record["start"] + record["length"])
                return Example(np.array(store.ids[window]), np.array(store.is_answer[window]))
            index -= len(chosen)
        raise IndexError(index)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([store.index[name][chosen] for store, chosen in self.parts])

    def trained_tokens(self) -> int:
        return int((self.lengths - 1 if self.train_on_inputs else self.column("answer_tokens")).sum())

    def dump(self, path: Path) -> None:
        is_stream = path.is_symlink() or (path.exists() and not path.is_file())  # Such as /dev/stdout.
        with nullcontext(path) if is_stream else files.staged(path) as target, target.open("w") as file:
            for ids, trained in self:
                labels = np.where(trained, ids, IGNORED)
                file.write(json.dumps({"input_ids": ids.tolist(), "labels": labels.tolist()}) + "\n")


@dataclass
class Data:
    train: Examples
    held_out: Examples

    @property
    def stores(self) -> list[Store]:
        return list(dict.fromkeys(store for store, _ in self.train.parts + self.held_out.parts))

    @property
    def prompt_type(self) -> str:
        """The format of most training rows, which generation then uses."""
        return self.train.parts[0][0].tally.prompt_types.most_common(1)[0][0]

    def rows_with(self, feature: str) -> int:
        return sum(store.tally.counts[feature] for store in self.stores)

    def fingerprint(self) -> str:
        return files.digest(
            [hashlib.sha256(part.column("hash").data).hexdigest() for part in (self.train, self.held_out)]
        )


def prepare(options: TrainOptions, encoder: Encoder) -> Data:
    location = options.data_path or str(sources.EXAMPLE)
    splits = sources.find_splits(location, options, options.dataset_config)
    source = sources.pick(splits, location, options.dataset_split or "train")
    validation = _validation_source(options, {name: split for name, split in splits.items() if split is not source})
    store = held_store = tokenize(source, options.columns, encoder, options)
    rows, random = store.index["row"], np.random.default_rng(options.order_seed)

    if validation:
        held_store = tokenize(validation, options.columns, encoder, options)
        train, held = np.arange(len(rows)), np.arange(len(held_store.index))
    else:
        # Whole rows are held out, so that the parts of one document stay on one side.
        numbers = np.unique(rows)
        is_held = np.isin(rows, random.permutation(numbers)[: _held_out_rows(options, len(numbers))])
        train, held = np.flatnonzero(~is_held | (is_held.all() and not options.do_train)), np.flatnonzero(is_held)
    parts = [(store, _first_rows(store, train, options.max_train_samples))]
    if options.data_mix_in_path:
        parts.append(_mix_in(options, encoder, len(parts[0][1]), random))
    held_parts = [(held_store, _first_rows(held_store, held, options.max_eval_samples))]
    return Data(Examples(parts, options.train_on_inputs), Examples(held_parts, options.train_on_inputs))


def _validation_source(options: TrainOptions, splits: dict[str, sources.Source]) -> sources.Source | None:
    if options.valid_path:
        found = sources.find_splits(options.valid_path, options)
        return sources.pick(found, options.valid_path, *_VALIDATION_SPLITS, "train")
    wanted = options.do_eval and options.val_set_size is None
    name = next((name for name in _VALIDATION_SPLITS if wanted and name in splits), None)
    if unused := [other for other in splits if other != name]:
        console.notice(f"splits that are not used: {', '.join(unused)}.")
    return splits[name] if name else None


def _held_out_rows(options: TrainOptions, available: int) -> int:
    asked = options.val_set_size
    if not options.do_eval or asked == 0:
        return 0
    if asked is None:
        count = min(min(available, options.max_train_samples or available) // 10, _DEFAULT_HELD_OUT_ROWS)
        if not count:
            console.notice("with under 10 rows, none is held out. --val_set_size or --valid_path turns evaluation on.")
        return count
    count = int(asked) if asked >= 1 else max(1, round(asked * available))
    most = available // 2 if options.do_train else available
    if count > most:
        console.notice(f"holding out {count:,} of {available:,} rows would leave too few, so {most:,} are held out.")
    return min(count, most)


def _first_rows(store: Store, chosen: np.ndarray, count: int | None) -> np.ndarray:
    if count is None:
        return chosen
    rows = store.index["row"][chosen]
    return chosen[np.isin(rows, np.unique(rows)[:count])]


def _mix_in(options: TrainOptions, encoder: Encoder, own: int, random: np.random.Generator) -> tuple[Store, np.ndarray]:
    location = str(options.data_mix_in_path)
    if options.data_mix_in_prompt_type:
        encoder = Encoder(encoder.tokenizer, options.data_mix_in_prompt_type, encoder.system_prompt)
    source = sources.pick(sources.find_splits(location, options), location, "train")
    store = tokenize(source, options.data_mix_in_columns, encoder, options)
    count = round(own * options.data_mix_in_factor)
    if not count:
        raise UsageError(
            "--data_mix_in_factor is so small that nothing is mixed in. Raise it, or drop the second data set."
        )
    if count > len(store.index):
        console.notice(f"{location} has {len(store.index):,} examples, which are repeated to mix in {count:,}.")
    return store, np.sort(np.resize(random.permutation(len(store.index)), count))
