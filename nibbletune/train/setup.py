"""The steps by which finetune.py gets from its config to a loaded policy. Only the last reads any weight."""

import importlib.util
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from nibbletune import console, runs
from nibbletune.cards import Machine
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import CHOSEN, REJECTED
from nibbletune.data.loading import load_data
from nibbletune.data.readers.snapshot import Snapshot
from nibbletune.data.readers.text import text_or_file
from nibbletune.data.steps import Steps
from nibbletune.distributed.planned import PlannedWorld
from nibbletune.distributed.sharding import Replicas
from nibbletune.distributed.world import World
from nibbletune.errors import UsageError
from nibbletune.model import adapter_files, memory, targets
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.frozen import FrozenWeights
from nibbletune.model.loader import AdaptedModel
from nibbletune.model.memory import MemoryPlan
from nibbletune.model.policy import Policy
from nibbletune.model.precision import Precision, compute_dtype
from nibbletune.model.repository import Repository
from nibbletune.model.source import ModelSource
from nibbletune.model.tokenizer import load_tokenizer
from nibbletune.options import ObjectiveOptions, SpeedOptions, TrainConfig
from nibbletune.runs import Conventions, PromptFormat
from nibbletune.train import defaults, preference
from nibbletune.train.earlier import EarlierRun
from nibbletune.train.objectives import Objective, Supervised
from nibbletune.train.plan import Planner


def join_world(options: SpeedOptions) -> World:
    if options.plan_for:
        return PlannedWorld(Machine.named(options.plan_for), options.split_layers)
    return World(options.ddp_timeout, options.split_layers)


def open_base(config: TrainConfig, start: SavedAdapter | None, earlier: EarlierRun, world: World) -> ModelSource:
    """A hub base at the commit that the run or its starting adapter recorded. All ranks take the first one's."""
    name, hub = config.model.base_model, config.hub
    revision = runs.revision(name, hub.revision, earlier.record, start.base_record() if start else {})
    commit = world.from_main(lambda: Repository(name, hub, revision).commit)
    adapted = adapter_files.adapted_modules(start.tensors) if start else earlier.adapted_modules
    return ModelSource(Repository(name, hub, commit or revision)).fitted_to(adapted)


def choose_conventions(config: TrainConfig, start: SavedAdapter | None, earlier: EarlierRun) -> Conventions:
    """Those of the run that is resumed or evaluated. Data that is new to it is read as a new run would."""
    if config.training.do_train or not start:
        return Conventions.of(earlier.record)
    if "data_path" in config.implied:
        return start.conventions
    return Conventions(follows_tokenizer_json=start.conventions.follows_tokenizer_json)


def load_chat_format(
    config: TrainConfig, source: ModelSource, start: SavedAdapter | None, earlier: EarlierRun, conventions: Conventions
) -> ChatFormat:
    options = config.prompts
    if start and not config.model.tokenizer:
        tokenizer = start.tokenizer(source, conventions)
        start.restore_template(tokenizer, source)
    else:
        tokenizer = load_tokenizer(source.tokenizer_home(config.model.tokenizer), conventions.follows_tokenizer_json)
    if options.chat_template:
        tokenizer.chat_template = text_or_file(f"@{options.chat_template}")
    tokenizer.add_tokens(list(options.special_tokens), special_tokens=True)
    inherited = start.prompt_format if start else PromptFormat.of(source.export_record())
    settings = PromptFormat(
        options.prompt_type,
        options.system_prompt,
        json.loads(options.chat_template_kwargs or "{}"),
        earlier.day,
        added_tokens=tuple(dict.fromkeys((*inherited.added_tokens, *options.special_tokens))),
    )
    return ChatFormat(tokenizer, settings)


def load_data_that_fits(
    config: TrainConfig,
    chat: ChatFormat,
    conventions: Conventions,
    snapshot: Snapshot | None,
    model: AdaptedModel,
    world: World,
) -> tuple[TrainConfig, Data]:
    """Also the final config, which run.json records. Unasked, rows are cut only if no memory plan holds them."""
    data = load_data(config, chat, conventions, snapshot)
    longest = int(data.train_set.lengths.max())
    may_cut = config.training.do_train and "cutoff_len" not in config.settled
    if may_cut and world.any(longest > defaults.SHORTEST_CUTOFF):
        context = config.prompts.cutoff_len
        objective = make_objective(config, data)
        while shorter := defaults.shorter_cutoff(make_planner(config, model, data, objective, world)):
            config = config.updated(cutoff_len=shorter)
            data = load_data(config, chat, conventions, snapshot)
        if config.prompts.cutoff_len != context:
            console.notice(
                f"the longest example has {longest:,} tokens, which the memory cannot hold, so --cutoff_len is "
                f"{config.prompts.cutoff_len:,}."
            )
    return config.updated(batch_size=defaults.batch_size(config, data.train_set)), data


def make_planner(config: TrainConfig, model: AdaptedModel, data: Data, objective: Objective, world: World) -> Planner:
    steps = Steps(data.train_set, config.training)
    has_reference = bool(objective.references)
    return Planner(config.speed, config.adapter, config.training.optim, model, steps, world, has_reference)


def empty_model(
    config: TrainConfig,
    source: ModelSource,
    start: SavedAdapter | None,
    chat: ChatFormat,
    earlier: EarlierRun,
    world: World,
) -> AdaptedModel:
    record = earlier.record or (start.record if start else {})
    quantizes_experts = not record or record["quantizes_experts"]
    precision = Precision.of(config.as_dict(), _compute_dtype(config, source, earlier, world), quantizes_experts)
    token_ids = chat.tokenizer.convert_tokens_to_ids(list(config.prompts.special_tokens))
    if start:
        model = start.attach_to(source, precision, config.adapter.lora_dropout, narrow_tables=True)
        if max(token_ids, default=0) >= model.anatomy.vocab_size:
            raise UsageError("--special_tokens cannot be added to an existing adapter. Export it, and train on that.")
        tables = [name for name in model.weights.replacements if not name.endswith("bias")]
        if tables and config.training.do_train:
            raise UsageError(
                f"the adapter replaces {tables[0]} whole, which we do not train. Export it, and train on that."
            )
    else:
        if earlier.fits(config.as_dict(), source.anatomy.modules):
            lora_config = replace(earlier.lora_config, lora_dropout=config.adapter.lora_dropout)
        else:
            token_ids = sorted({*token_ids, *_unlearnt_tokens(chat, source)})
            lora_config = targets.new_config(config.adapter, source, token_ids)
        rows = [index for ids in (lora_config.trainable_token_indices or {}).values() for index in ids]
        model = AdaptedModel(
            FrozenWeights(source, precision, max(rows, default=-1) + 1), lora_config, narrow_tables=True
        )

    if "embedding_lr_scale" in config.given and not model.lora_config.trainable_token_indices:
        console.notice("--embedding_lr_scale has no effect: no rows of tokens are trained.")
    _warn_if_little_is_quantized(model)
    _warn_of_slow_mixers(model, world.device)
    return model


def _compute_dtype(config: TrainConfig, source: ModelSource, earlier: EarlierRun, world: World) -> torch.dtype:
    """A run that has got as far as a checkpoint in float16 goes on in it, whatever is said of its family."""
    native = world.native_dtype()
    is_unasked = config.model.bf16 is None and config.model.fp16 is None
    if is_unasked and native == torch.float16 and earlier.record.get("compute_dtype") == "float16":
        return native
    return compute_dtype(config.model, native, source.text_config.model_type)


def _unlearnt_tokens(chat: ChatFormat, source: ModelSource) -> list[int]:
    """The template's tokens, if the base does not know the one to stop at. Another model's tokenizer cannot say."""
    stop, learnt = chat.stop_ids()[0], source.eos_ids()
    if stop not in learnt:
        with suppress(UsageError):  # A base need not have a tokenizer.
            learnt.append(load_tokenizer(source.repository).eos_token_id)
    if stop in learnt:
        return []
    marker = chat.tokenizer.convert_ids_to_tokens(stop)
    console.notice(f"this base never learnt to stop at {marker}, so the template's tokens are trained too.")
    return chat.template_token_ids()


def _warn_if_little_is_quantized(model: AdaptedModel) -> None:
    anatomy = model.anatomy
    body = {name: anatomy.shapes[name].numel() for layer in anatomy.layers for name in anatomy.units[layer]}
    share = sum(body.get(name, 0) for name in model.weights.quantized) / sum(body.values())
    if model.precision.bits < 16 and share < 0.8:
        console.notice(f"only {share:.0%} of the layers' weights can be quantized. The rest stay in the compute type.")
    has_experts, are_linears = (any(".experts." in name for name in names) for names in (body, anatomy.linears))
    if has_experts and not anatomy.stacks and not are_linears:
        console.notice("transformers runs this model's experts in a way of their own, so they get no adapter.")


def _warn_of_slow_mixers(model: AdaptedModel, device: torch.device) -> None:
    if model.anatomy.delta_nets and device.type == "cuda" and not importlib.util.find_spec("fla"):
        console.notice(
            "this model's DeltaNet layers are slow without their kernels: pip install flash-linear-attention"
        )


def check_data(config: TrainConfig, data: Data, vocab_size: int, is_trial: bool) -> None:
    if (largest := max(cache.stats.largest_id for cache in data.caches)) >= vocab_size:
        raise UsageError(
            f"the data has the token id {largest:,} and the model only {vocab_size:,} embedding rows. "
            "Use the model's own tokenizer, or add the token with --special_tokens."
        )
    options = config.evaluation
    if options.score_rows and any(cache.source.holds(options.score_rows) for cache in data.caches):
        raise UsageError(f"--score_rows would overwrite the data in {options.score_rows}. Name a file to write to.")
    needs_eval_set = {
        "--sweep": is_trial,
        "--val_metrics": options.val_metrics,
        "--score_rows": options.score_rows,
        "--early_stopping_patience": options.early_stopping_patience,
        "--load_best_model_at_end": options.load_best_model_at_end,
        "--do_train False": not config.training.do_train and not options.do_mmlu_eval,
    }
    for flag, is_set in needs_eval_set.items():
        if is_set and not len(data.eval_set):
            raise UsageError(f"{flag} needs held-out data, and there is none. Set --val_set_size or --valid_path.")
    if options.val_metrics and not len(data.eval_set.with_side(CHOSEN)):
        raise UsageError("--val_metrics needs a held-out answer that is labelled as good. Raise --val_set_size.")


def warn_if_other_rows(config: TrainConfig, data: Data, start: SavedAdapter | None) -> None:
    """A run's held-out rows are found by splitting its data again."""
    recorded = start.record.get("eval_fingerprint") if start and not config.training.do_train else None
    if "data_path" in config.implied and recorded not in (None, data.eval_set.fingerprint()):
        console.notice(
            "the data or its options have changed since the run, so these are not the rows that it held out."
        )


def make_objective(config: TrainConfig, data: Data) -> Objective:
    options = config.objective
    match options.objective:
        case "sft":
            return Supervised()
        case "dpo":
            return preference.DPO(options, len(data))
        case "orpo":
            return preference.ORPO(options)
        case "simpo":
            return preference.SimPO(options)
        case "kto":
            _warn_of_uneven_labels(options, data.train_set)
            return preference.KTO(options, data, config.prompts.cutoff_len or 2**31)


def _warn_of_uneven_labels(options: ObjectiveOptions, train_set: Dataset) -> None:
    good, bad = (len(train_set.with_side(side)) for side in (CHOSEN, REJECTED))
    if not good or not bad:
        console.notice(f"every answer is labelled as {'good' if good else 'bad'}, and KTO works best with both kinds.")
    elif (
        not bad * options.undesirable_weight / 2
        <= good * options.desirable_weight
        <= 2 * bad * options.undesirable_weight
    ):
        console.notice(
            f"{good:,} good and {bad:,} bad answers weigh unevenly. "
            f"--desirable_weight {bad / good:.2g} --undesirable_weight 1 would balance them."
        )


def load_policy(
    config: TrainConfig,
    model: AdaptedModel,
    start: SavedAdapter | None,
    plan: MemoryPlan,
    sharding: Replicas,
    loaded: dict[str, Any],
    world: World,
) -> Policy:
    torch.set_float32_matmul_precision("high" if config.model.tf32 and world.device.type == "cuda" else "highest")
    model.load(world.devices, config.training.seed, sharding.shard, plan, loaded)
    if start:
        adapter_files.assign(model.module, start.tensors)
        if mismatch := start.base_mismatch(model.weights, every_byte=True):
            console.notice(f"{mismatch}.")
    memory.return_freed_memory()
    world.barrier()
    return Policy(model, world.device)
