"""From a run's options to its training and held-out sets, in these stages:

1. Find the sources: what is trained, held out and mixed in. `readers/sources.py` knows files, folders and the hub.
2. Tokenize each. `tokenization.py` makes examples of the rows, and `cache.py` keeps them on disk.
3. Split the training source, unless the held-out rows have a source of their own. `splitting.py` chooses the rows.
4. Limit both sets to --max_train_samples and --max_eval_samples.
5. Mix in examples of a second data set.

The last three copy no tokens. They only narrow a `Selection` of a cache's examples, which `dataset.py` reads.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nibbletune.config.metrics import user_functions
from nibbletune.config.options import DataOptions, TrainConfig
from nibbletune.data import splitting
from nibbletune.data.cache import TokenCache, tokenize
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.dataset import Data, Dataset, Selection
from nibbletune.data.groups import RowKind
from nibbletune.data.readers import sources
from nibbletune.data.readers.snapshot import Snapshot
from nibbletune.data.readers.sources import Source
from nibbletune.data.rows import RowParser
from nibbletune.data.tokenization import Tokenization
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.runs.record import Conventions

_DEFAULT_HELD_OUT_ROWS = 128  # Or a tenth of the rows, if that is fewer.
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


class _Sources(NamedTuple):
    """A job's sources, by their use."""

    trained: Source | None = None  # A job that only evaluates may have none.
    held_out: Source | None = None  # Without it, `trained` is split.
    mixed_in: Source | None = None


def load_data(
    config: TrainConfig, chat: ChatFormat, row_kind: RowKind, conventions: Conventions, snapshot: Snapshot | None = None
) -> Data:
    """A job's training and held-out sets. With a `snapshot`, the files are read as they stood when it was taken."""
    options = config.data
    cache_dir = config.hub.cache_dir
    seed = config.training.order_seed
    random = np.random.default_rng(seed)

    found = _find_sources_in(snapshot, config, conventions.asks_about_rows)
    first_source = found.trained or found.held_out
    assert first_source

    tokenization = Tokenization(
        chat=chat,
        columns=_columns_for(first_source, config),
        encoding=options.encoding,
        options=config.prompts,
        skip_bad_rows=options.skip_bad_rows,
        row_kind=row_kind,
        objective=config.objective.objective,
        asks_about_rows=conventions.asks_about_rows,
        keeps_rows=bool(user_functions(config.evaluation.val_metrics)),
        metric_columns=conventions.metric_columns,
    )
    if found.held_out:
        train = Selection.all_of(tokenize(found.trained, tokenization, cache_dir)) if found.trained else None
        held_out = Selection.all_of(tokenize(found.held_out, tokenization, cache_dir))
    else:
        train, held_out = _split(tokenize(first_source, tokenization, cache_dir), config, conventions, random)

    evaluated = [held_out.at_most(config.evaluation.max_eval_samples, seed, conventions)]
    trained = [train.at_most(options.max_train_samples, seed, conventions)] if train else evaluated

    if train and found.mixed_in:
        mix = tokenize(found.mixed_in, _for_the_mix(tokenization, options), cache_dir)
        barred_prompts = held_out.cache.index["prompt"][held_out.indices if conventions.splits_by_prompt else []]
        trained.append(_mix_in(mix, barred_prompts, options, len(trained[0].indices), random))

    train_on_inputs = config.prompts.train_on_inputs
    column_names = sorted({name for cache, _ in trained + evaluated for name in cache.stats.columns})
    train_set = Dataset(trained, train_on_inputs, row_kind, column_names)
    eval_set = Dataset(evaluated, train_on_inputs, row_kind, column_names, first_index=len(train_set))
    return Data(train_set, eval_set, chat)


def _find_sources_in(snapshot: Snapshot | None, config: TrainConfig, asks: bool) -> _Sources:
    """The snapshot's copies of the sources, or without one the sources themselves."""
    if not snapshot:
        return _find_sources(config, asks)

    def find() -> dict[str, Source]:
        return {use: source for use, source in _find_sources(config, asks)._asdict().items() if source}

    options = config.data
    key = (options.data_path, options.dataset_config, options.dataset_split, options.data_mix_in_path)
    return _Sources(**snapshot.sources(key, find))


def _find_sources(config: TrainConfig, asks: bool) -> _Sources:
    """With `asks` off, a file's name that leaves its split in doubt is guessed at."""
    options = config.data

    def pick_from(path: str, *wanted: str) -> Source:
        return sources.pick_noting_others(sources.find_splits(path, config.hub, asks=asks), path, *wanted)

    held_out = None
    if config.evaluation.valid_path:
        held_out = pick_from(config.evaluation.valid_path, *_VALIDATION_SPLITS, "train")
        if not config.training.do_train:
            return _Sources(held_out=held_out)

    location = options.data_path or str(sources.EXAMPLE)
    splits = sources.find_splits(location, config.hub, options.dataset_config, options.dataset_split, asks)
    if _is_named_for_evaluation(config):
        wanted = [options.dataset_split] if options.dataset_split else [*_VALIDATION_SPLITS, "train"]
        return _Sources(held_out=sources.pick_noting_others(splits, location, *wanted))

    train_split = options.dataset_split or "train"
    trained = sources.pick(splits, location, train_split)  # First, so that an error lists every split.
    if not held_out:
        held_out = _pop_validation_split(splits, train_split, config)
        trained = sources.pick_noting_others(splits, location, train_split)

    mixed_in = pick_from(options.data_mix_in_path, "train") if options.data_mix_in_path else None
    return _Sources(trained, held_out, mixed_in)


def _is_named_for_evaluation(config: TrainConfig) -> bool:
    """Whether a job that trains nothing evaluates all of --data_path.

    If not, it splits the data as a run would, to find the rows that the run held out.
    """
    evaluation = config.evaluation
    if config.training.do_train or not evaluation.do_eval or evaluation.val_set_size is not None:
        return False
    return "data_path" in config.given or (bool(evaluation.score_rows) and "data_path" not in config.implied)


def _pop_validation_split(splits: dict[str, Source], train_split: str, config: TrainConfig) -> Source | None:
    """Take the data set's own validation split out of `splits`, if it has one and --val_set_size is not given."""
    if not config.evaluation.do_eval or config.evaluation.val_set_size is not None:
        return None
    trained_name = train_split.partition("[")[0]  # Without a slice, as in train[:1000].
    for name in _VALIDATION_SPLITS:
        if name in splits and name != trained_name:
            return splits.pop(name)
    return None


def _columns_for(source: Source, config: TrainConfig) -> tuple[str, ...]:
    """The --columns to read with. A run's own also serve for the data that it is evaluated on, if that has them."""
    columns = config.data.columns
    is_inherited = "columns" in config.implied and "data_path" not in config.implied and not config.training.do_train
    if is_inherited and not RowParser(columns, config.data.encoding).fits(source):
        return ()
    return columns


def _split(
    cache: TokenCache, config: TrainConfig, conventions: Conventions, random: np.random.Generator
) -> tuple[Selection | None, Selection]:
    """What is trained, if anything is left, and what is held out. The parts of one document stay on one side."""
    rows, first_examples = np.unique(cache.index["row"], return_index=True)
    keeps_half = config.training.do_train or "val_set_size" in config.implied
    most = len(rows) // 2 if keeps_half else len(rows)
    count = _held_out_count(config, len(rows), most)

    prompts = cache.index["prompt"][first_examples] if conventions.splits_by_prompt else rows
    held_rows = rows[splitting.hold_out(prompts, count, most, random)]
    if len(held_rows) != count and (config.evaluation.val_set_size or len(held_rows) < count / 2):
        console.notice(f"rows with one prompt stay together, so {len(held_rows):,} are held out, and not {count:,}.")

    is_held = np.isin(cache.index["row"], held_rows)
    train = None if is_held.all() else Selection(cache, np.flatnonzero(~is_held))
    return train, Selection(cache, np.flatnonzero(is_held))


def _held_out_count(config: TrainConfig, available: int, most: int) -> int:
    """How many of the available rows to hold out. --val_set_size is a count, or below 1 a share."""
    size = config.evaluation.val_set_size
    if not config.evaluation.do_eval or size == 0:
        return 0
    if size is None:
        used = min(available, config.data.max_train_samples or available)
        count = min(used // 10, _DEFAULT_HELD_OUT_ROWS)
        if not count:
            console.notice("with under 10 rows, none is held out. --val_set_size or --valid_path turns evaluation on.")
        return count
    count = int(size) if size >= 1 else max(1, round(size * available))
    if count > most:
        reason = "would leave too few" if most < available else "is impossible"
        console.notice(f"holding out {count:,} of {available:,} rows {reason}, so {most:,} are held out.")
    return min(count, most)


def _for_the_mix(tokenization: Tokenization, options: DataOptions) -> Tokenization:
    """The second data set has its own prompt type and columns."""
    chat = tokenization.chat
    return replace(
        tokenization,
        chat=chat.variant(prompt_type=options.data_mix_in_prompt_type or chat.settings.prompt_type),
        columns=options.data_mix_in_columns,
        columns_flag="--data_mix_in_columns",
    )


def _mix_in(
    cache: TokenCache, barred_prompts: np.ndarray, options: DataOptions, main_count: int, random: np.random.Generator
) -> Selection:
    """Examples of the second data set: --data_mix_in_factor for each of the `main_count` that the first has."""
    count = round(main_count * options.data_mix_in_factor)
    if not count:
        raise UsageError(
            "--data_mix_in_factor is so small that nothing is mixed in. Raise it, or drop the second data set."
        )
    usable = np.flatnonzero(~np.isin(cache.index["prompt"], barred_prompts))
    if not len(usable):
        raise UsageError(f"every prompt of {cache.name} is held out, so nothing can be mixed in. Name other data.")
    barred = len(cache.index) - len(usable)
    if barred:
        console.notice(f"{console.counted(barred, 'example')} of {cache.name} have a held-out prompt, and stay out.")
    if count > len(usable):
        console.notice(f"{cache.name} has {len(usable):,} examples, which are repeated to mix in {count:,}.")
    return Selection(cache, np.sort(np.resize(random.permutation(usable), count)))
