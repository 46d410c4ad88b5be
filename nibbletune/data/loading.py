"""From a run's options to its data: sources found, tokenized, split, limited and mixed."""

from dataclasses import replace
from functools import partial

import numpy as np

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

_DEFAULT_HELD_OUT_ROWS = 128
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


def load_data(
    config: TrainConfig, chat: ChatFormat, row_kind: RowKind, conventions: Conventions, snapshot: Snapshot | None = None
) -> Data:
    options, seed, cache_dir = config.data, config.training.order_seed, config.hub.cache_dir
    place = options.data_path, options.dataset_config, options.dataset_split, options.data_mix_in_path
    find = partial(_find_sources, config, conventions.asks_about_rows)
    found = snapshot.sources(place, find) if snapshot else find()
    how = Tokenization(
        chat,
        _columns_for(found.get("trained") or found["held out"], config),
        options.encoding,
        config.prompts,
        options.skip_bad_rows,
        row_kind,
        config.objective.objective,
        conventions.asks_about_rows,
    )
    random = np.random.default_rng(seed)
    whole = {use: _whole(tokenize(found[use], how, cache_dir)) for use in ("trained", "held out") if use in found}
    if "held out" in whole:
        train, held_out = whole.get("trained"), whole["held out"]
    else:
        train, held_out = _split(whole["trained"].cache, config, conventions, random)
    evaluated = [held_out.at_most(config.evaluation.max_eval_samples, seed, conventions)]
    trained = [train.at_most(options.max_train_samples, seed, conventions)] if train else evaluated
    if train and "mixed in" in found:
        mix_chat = chat.variant(prompt_type=options.data_mix_in_prompt_type or chat.settings.prompt_type)
        mix = _tokenize_mix(
            found["mixed in"], replace(how, chat=mix_chat, columns=options.data_mix_in_columns), cache_dir
        )
        barred = held_out.cache.index["prompt"][held_out.indices if conventions.splits_by_prompt else []]
        trained.append(_mix_in(mix, barred, options, len(trained[0].indices), random))

    on_inputs, compares = config.prompts.train_on_inputs, row_kind.compares
    train_set = Dataset(trained, on_inputs, compares)
    return Data(train_set, Dataset(evaluated, on_inputs, compares, first_index=len(train_set)), chat)


def _find_sources(config: TrainConfig, asks: bool) -> dict[str, Source]:
    """By their use: "trained", "held out" and "mixed in". Where the second is missing, the first is split."""
    options, hub, evaluation = config.data, config.hub, config.evaluation
    found = {}
    if path := evaluation.valid_path:
        splits = sources.find_splits(path, hub, asks=asks)
        found["held out"] = sources.pick_noting_others(splits, path, *_VALIDATION_SPLITS, "train")
        if not config.training.do_train:
            return found

    location, named = options.data_path or str(sources.EXAMPLE), options.dataset_split
    splits = sources.find_splits(location, hub, options.dataset_config, named, asks)
    if _is_named_for_evaluation(config):
        wanted = [named] if named else [*_VALIDATION_SPLITS, "train"]
        return {"held out": sources.pick_noting_others(splits, location, *wanted)}
    found["trained"] = sources.pick(splits, location, named or "train")
    if "held out" not in found:
        others = [name for name in splits if name != (named or "train").partition("[")[0]]
        wants_split = evaluation.do_eval and evaluation.val_set_size is None
        if wants_split and (validation := next((name for name in _VALIDATION_SPLITS if name in others), None)):
            found["held out"] = splits[validation]
            others.remove(validation)
        if others:
            console.notice(f"splits that are not used: {', '.join(others)}.")
    if path := options.data_mix_in_path:
        found["mixed in"] = sources.pick_noting_others(sources.find_splits(path, hub, asks=asks), path, "train")
    return found


def _is_named_for_evaluation(config: TrainConfig) -> bool:
    """Otherwise a job that trains nothing splits the data as a run would, to find the rows that it held out."""
    evaluation = config.evaluation
    if config.training.do_train or not evaluation.do_eval or evaluation.val_set_size is not None:
        return False
    return "data_path" in config.given or (bool(evaluation.score_rows) and "data_path" not in config.implied)


def _columns_for(source: Source, config: TrainConfig) -> tuple[str, ...]:
    """A run's own --columns also serve for the data that it is evaluated on, if that has them."""
    columns = config.data.columns
    is_inherited = "columns" in config.implied and "data_path" not in config.implied and not config.training.do_train
    return () if is_inherited and not RowParser(columns, config.data.encoding).fits(source) else columns


def _whole(cache: TokenCache) -> Selection:
    return Selection(cache, np.arange(len(cache.index)))


def _split(
    cache: TokenCache, config: TrainConfig, conventions: Conventions, random: np.random.Generator
) -> tuple[Selection | None, Selection]:
    """What is trained, if anything is left, and what is held out. The parts of one document stay on one side."""
    rows, firsts = np.unique(cache.index["row"], return_index=True)
    keeps_some = config.training.do_train or "val_set_size" in config.implied
    most = len(rows) // 2 if keeps_some else len(rows)
    count = _held_out_count(config, len(rows), most)
    prompts = cache.index["prompt"][firsts] if conventions.splits_by_prompt else rows
    held = rows[splitting.hold_out(prompts, count, most, random)]
    if len(held) != count and (config.evaluation.val_set_size or len(held) < count / 2):
        console.notice(f"rows with one prompt stay together, so {len(held):,} are held out, and not {count:,}.")
    is_held = np.isin(cache.index["row"], held)
    train = None if is_held.all() else Selection(cache, np.flatnonzero(~is_held))
    return train, Selection(cache, np.flatnonzero(is_held))


def _held_out_count(config: TrainConfig, available: int, most: int) -> int:
    asked = config.evaluation.val_set_size
    if not config.evaluation.do_eval or asked == 0:
        return 0
    if asked is None:
        count = min(min(available, config.data.max_train_samples or available) // 10, _DEFAULT_HELD_OUT_ROWS)
        if not count:
            console.notice("with under 10 rows, none is held out. --val_set_size or --valid_path turns evaluation on.")
        return count
    count = int(asked) if asked >= 1 else max(1, round(asked * available))
    if count > most:
        reason = "would leave too few" if most < available else "is impossible"
        console.notice(f"holding out {count:,} of {available:,} rows {reason}, so {most:,} are held out.")
    return min(count, most)


def _tokenize_mix(source: Source, how: Tokenization, cache_dir: str | None) -> TokenCache:
    try:
        return tokenize(source, how, cache_dir)
    except UsageError as error:
        raise UsageError(str(error).replace("--columns", "--data_mix_in_columns")) from None


def _mix_in(
    cache: TokenCache, held_out_prompts: np.ndarray, options: DataOptions, own: int, random: np.random.Generator
) -> Selection:
    count = round(own * options.data_mix_in_factor)
    if not count:
        raise UsageError(
            "--data_mix_in_factor is so small that nothing is mixed in. Raise it, or drop the second data set."
        )
    usable = np.flatnonzero(~np.isin(cache.index["prompt"], held_out_prompts))
    if not len(usable):
        raise UsageError(f"every prompt of {cache.name} is held out, so nothing can be mixed in. Name other data.")
    if barred := len(cache.index) - len(usable):
        console.notice(f"{console.counted(barred, 'example')} of {cache.name} have a held-out prompt, and stay out.")
    if count > len(usable):
        console.notice(f"{cache.name} has {len(usable):,} examples, which are repeated to mix in {count:,}.")
    return Selection(cache, np.sort(np.resize(random.permutation(usable), count)))
