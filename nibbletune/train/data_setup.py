"""A job's prompt format and its data, with the two defaults that depend on the data: the cutoff and the batch size."""

import datetime
import json
from collections.abc import Callable
from dataclasses import replace

from nibbletune.base.processor import open_gallery
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.metrics import NO_METRIC
from nibbletune.config.options import TrainConfig, TrainingOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.dataset import Data
from nibbletune.data.groups import CHOSEN
from nibbletune.data.loading import load_data
from nibbletune.data.readers.snapshot import Snapshot
from nibbletune.data.readers.text import text_or_file
from nibbletune.distributed.world import World
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.memory import advice
from nibbletune.memory.planner import Planner
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.objectives.objective import Objective
from nibbletune.runs.record import Conventions, PromptFormat
from nibbletune.train.earlier import EarlierRun

SHORTEST_CUTOFF = 2048  # A machine that cannot hold this much is too small for the job, which the user should hear.
_SMALLEST_BATCH = 4
_ENOUGH_STEPS = 200


def choose_conventions(
    config: TrainConfig, initial_adapter: SavedAdapter | None, earlier: EarlierRun, metric_columns: set[str]
) -> Conventions:
    """Those of the run that is resumed or evaluated. Data that is new to it is read as a new run would."""
    if config.training.do_train or not initial_adapter:
        kept = earlier.record.conventions if earlier.record else Conventions()
    elif "data_path" in config.implied:
        kept = initial_adapter.conventions
    else:
        trained = initial_adapter.conventions
        kept = Conventions(follows_tokenizer_json=trained.follows_tokenizer_json, metric_columns=trained.metric_columns)
    return replace(kept, metric_columns=tuple(sorted(metric_columns.union(kept.metric_columns))))


def load_chat_format(
    config: TrainConfig,
    source: ModelSource,
    initial_adapter: SavedAdapter | None,
    day: datetime.date,
    conventions: Conventions,
) -> ChatFormat:
    """The tokenizer and the template, for every row that brings no format of its own."""
    options = config.prompts
    if initial_adapter and not config.model.tokenizer:
        tokenizer = initial_adapter.tokenizer(source, conventions)
        initial_adapter.restore_template(tokenizer, source)
    else:
        tokenizer = load_tokenizer(source.tokenizer_home(config.model.tokenizer), conventions.follows_tokenizer_json)
    if options.chat_template:
        tokenizer.chat_template = text_or_file(f"@{options.chat_template}")
    tokenizer.add_tokens(list(options.special_tokens), special_tokens=True)

    built_on = initial_adapter.record if initial_adapter else source.export_record()
    inherited_tokens = built_on.added_tokens if built_on else ()
    settings = PromptFormat(
        prompt_type=options.prompt_type,
        system_prompt=options.system_prompt,
        variables=json.loads(options.chat_template_kwargs or "{}"),
        day=day,
        added_tokens=tuple(dict.fromkeys((*inherited_tokens, *options.special_tokens))),
    )
    gallery = open_gallery(source, options.max_pixels, config.data.fetch_images) if conventions.reads_pictures else None
    is_bases_template = not options.chat_template and not initial_adapter and isinstance(tokenizer.chat_template, str)
    if gallery and is_bases_template:
        tokenizer.chat_template = gallery.processor.template_as_served(tokenizer.chat_template)
    return ChatFormat(tokenizer, settings, gallery)


def load_data_that_fits(
    config: TrainConfig,
    chat: ChatFormat,
    objective: type[Objective],
    conventions: Conventions,
    snapshot: Snapshot | None,
    plan_for: Callable[[TrainConfig, Data], Planner],
    world: World,
) -> tuple[TrainConfig, Data]:
    """The final config, and the data. Without --cutoff_len, rows are cut only if no memory plan holds them."""
    row_kind = objective.row_kind_for(config)
    data = load_data(config, chat, row_kind, conventions, snapshot)
    longest = int(data.train_set.lengths.max())
    context = config.prompts.cutoff_len
    is_ours_to_choose = config.training.do_train and "cutoff_len" not in config.settled and not row_kind.is_prompt
    may_cut = is_ours_to_choose and world.any(longest > SHORTEST_CUTOFF)
    while may_cut:
        cutoff_len = _shorter_cutoff(plan_for(config, data))
        if cutoff_len is None:
            break
        config = config.updated(cutoff_len=cutoff_len)
        data = load_data(config, chat, row_kind, conventions, snapshot)
    if config.prompts.cutoff_len != context:
        console.notice(
            f"the longest example has {longest:,} tokens, which the memory cannot hold, so --cutoff_len is "
            f"{config.prompts.cutoff_len:,}."
        )
    if objective.prefers_small_batches and "batch_size" not in config.settled and not config.training.max_steps:
        config = config.updated(batch_size=_batch_size(config.training.num_epochs * len(data.train_set)))
    return config, data


def _shorter_cutoff(planner: Planner) -> int | None:
    """A length to try next. None if the longest example fits, or if no cut that we would make unasked can help."""
    plan = planner.choose()
    if planner.needed(plan) > planner.limit:
        length = min(advice.fitting_length(planner, plan), planner.longest * 15 // 16)
    elif planner.host_needed(plan) > planner.host_limit:
        length = planner.longest // 2
    else:
        length = planner.longest
    length = max(min(planner.world.all_gather(length)), SHORTEST_CUTOFF)
    return length if length < planner.longest else None


def _batch_size(examples_seen: float) -> int:
    """Few rows are learnt better in more and smaller steps. docs/tuning.md has the measurements."""
    size = TrainingOptions.batch_size
    while size > _SMALLEST_BATCH and examples_seen / size < _ENOUGH_STEPS:
        size //= 2
    return size


def check_pictures(config: TrainConfig, data: Data, has_teacher: bool) -> None:
    if data.pictures and has_teacher:
        raise UsageError("a --teacher is shown no pictures, and the data has some. Train on its answers instead.")
    is_new_adapter = config.training.do_train and not config.adapter.lora_weights
    if config.adapter.train_vision and is_new_adapter and not data.train_set.column("picture_tokens").any():
        raise UsageError("--train_vision needs training rows with pictures. Leave it out, or check --columns image=.")
    for name in () if data.pictures else sorted(config.given & {"max_pixels", "fetch_images"}):
        console.notice(f"--{name} has no effect: no row that is used has a picture.")


def check_data(config: TrainConfig, data: Data, vocab_size: int, initial_adapter: SavedAdapter | None) -> None:
    """That the model can read it, and that it has what the options for evaluation need."""
    largest_id = max(cache.stats.largest_id for cache in data.caches)
    if largest_id >= vocab_size:
        raise UsageError(
            f"the data has the token id {largest_id:,} and the model only {vocab_size:,} embedding rows. "
            "Use the model's own tokenizer, or add the token with --special_tokens."
        )
    options = config.evaluation
    for flag, path in {"--score_rows": options.score_rows, "--dump_rollouts": config.output.dump_rollouts}.items():
        if path and any(cache.source.holds(path) for cache in data.caches):
            raise UsageError(f"{flag} would overwrite the data in {path}. Name a file to write to.")
    has_metrics = bool(options.val_metrics) and NO_METRIC not in options.val_metrics
    flags_on_held_out_data = {
        "--val_metrics": has_metrics,
        "--score_rows": options.score_rows,
        "--early_stopping_patience": options.early_stopping_patience,
        "--load_best_model_at_end": options.load_best_model_at_end,
        "--do_train False": not config.training.do_train and not options.do_mmlu_eval,
    }
    for flag, is_set in flags_on_held_out_data.items():
        if is_set:
            require_held_out(data, flag)
    if has_metrics and not len(data.eval_set.with_side(CHOSEN)):
        raise UsageError("--val_metrics needs a held-out answer that is labelled as good. Raise --val_set_size.")

    # An evaluation finds a run's held-out rows by splitting its data again.
    evaluated = initial_adapter.record if initial_adapter and not config.training.do_train else None
    held_out = evaluated.eval_fingerprint if evaluated and "data_path" in config.implied else None
    if held_out and held_out != data.eval_set.fingerprint():
        console.notice(
            "the data or its options have changed since the run, so these are not the rows that it held out."
        )


def require_held_out(data: Data, flag: str) -> None:
    if not len(data.eval_set):
        raise UsageError(f"{flag} needs held-out data, and there is none. Set --val_set_size or --valid_path.")
