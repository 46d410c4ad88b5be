"""A job's base, and its model with an adapter. No weight is read here."""

import importlib.util
from contextlib import suppress
from dataclasses import replace

import torch

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.processor import can_see
from nibbletune.base.repository import choose_revision
from nibbletune.base.skeletons import View
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.distributed.world import World
from nibbletune.formats.precision import BaseKind, Precision, compute_dtype
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.model import adapter_files, targets
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.train.earlier import EarlierRun

_USUAL_QUANTIZED_SHARE = 0.8


def open_base(
    config: TrainConfig, initial_adapter: SavedAdapter | None, earlier: EarlierRun, world: World
) -> ModelSource:
    """A hub base at the commit that the run or its first adapter recorded. All ranks take the first rank's commit."""
    name = config.model.base_model
    revision = choose_revision(
        name,
        config.hub.revision,
        earlier.record.pinned_base if earlier.record else None,
        initial_adapter.pinned_base if initial_adapter else None,
    )
    commit = world.from_main(lambda: open_repository(name, config.hub, revision).commit)
    adapted = adapter_files.adapted_modules(initial_adapter.tensors) if initial_adapter else earlier.adapted_modules
    source = ModelSource(open_repository(name, config.hub, commit or revision))
    if initial_adapter or not config.adapter.train_vision:
        return source.fitted_to(adapted)
    if not can_see(source):
        raise UsageError(f"--train_vision needs a model that can see, and {name} cannot. Leave it out.")
    return ModelSource(source.repository, View.WHOLE)


def empty_model(
    config: TrainConfig,
    source: ModelSource,
    initial_adapter: SavedAdapter | None,
    chat: ChatFormat,
    earlier: EarlierRun,
    world: World,
) -> AdaptedModel:
    """The model with its adapter's layers, on the meta device."""
    record = earlier.record or (initial_adapter.record if initial_adapter else None)
    quantizes_experts = record.quantizes_experts if record else True
    precision = Precision.of(config, _compute_dtype(config, source, earlier, world), quantizes_experts)
    if initial_adapter:
        model = _with_saved_adapter(config, source, precision, chat, initial_adapter)
    else:
        model = _with_new_adapter(config, source, precision, chat, earlier)

    if "embedding_lr_scale" in config.given and not model.lora_config.trainable_token_indices:
        console.notice("--embedding_lr_scale has no effect: no rows of tokens are trained.")
    if model.anatomy.delta_nets and world.device.type == "cuda" and not importlib.util.find_spec("fla"):
        console.notice(
            "this model's DeltaNet layers are slow without their kernels: pip install flash-linear-attention"
        )
    _warn_of_weights_left_out(model)
    if source.gguf_parts and not initial_adapter and config.prompts.prompt_type == "auto":
        _warn_of_what_gguf_leaves_out(chat, source)
    return model


def _with_saved_adapter(
    config: TrainConfig, source: ModelSource, precision: Precision, chat: ChatFormat, adapter: SavedAdapter
) -> AdaptedModel:
    model = adapter.attach_to(source, precision, config.adapter.lora_dropout, narrow_tables=True)
    if max(_special_token_ids(config, chat), default=0) >= model.anatomy.vocab_size:
        raise UsageError("--special_tokens cannot be added to an existing adapter. Export it, and train on that.")
    tables = [name for name in model.weights.replacements if not name.endswith("bias")]
    if tables and config.training.do_train:
        raise UsageError(
            f"the adapter replaces {tables[0]} whole, which we do not train. Export it, and train on that."
        )
    return model


def _with_new_adapter(
    config: TrainConfig, source: ModelSource, precision: Precision, chat: ChatFormat, earlier: EarlierRun
) -> AdaptedModel:
    if earlier.has_adapter_for(config, source.anatomy.modules):
        lora_config = replace(earlier.lora_config, lora_dropout=config.adapter.lora_dropout)
    else:
        trained_tokens = sorted({*_special_token_ids(config, chat), *_unlearnt_tokens(chat, source)})
        lora_config = targets.new_config(config.adapter, source, trained_tokens)
    trained_rows = [index for ids in (lora_config.trainable_token_indices or {}).values() for index in ids]
    weights = FrozenWeights(source, precision, vocab_size=max(trained_rows, default=-1) + 1)
    return AdaptedModel(weights, lora_config, narrow_tables=True)


def _special_token_ids(config: TrainConfig, chat: ChatFormat) -> list[int]:
    return chat.tokenizer.convert_tokens_to_ids(list(config.prompts.special_tokens))


def _compute_dtype(config: TrainConfig, source: ModelSource, earlier: EarlierRun, world: World) -> torch.dtype:
    base = BaseKind(source.text_config.model_type, source.dtype)
    resumed = getattr(torch, earlier.record.compute_dtype) if earlier.record else None
    return compute_dtype(config.model, world.device, world.native_dtype, base, resumed)


def _unlearnt_tokens(chat: ChatFormat, source: ModelSource) -> list[int]:
    """The template's tokens, if the base does not know the one to stop at."""
    stop = chat.stop_ids()[0]
    learnt = source.eos_ids()
    if stop not in learnt:
        with suppress(UsageError):  # A base need not have a tokenizer. The job's may be another model's.
            learnt.append(load_tokenizer(source.repository).eos_token_id)
    if stop in learnt:
        return []
    marker = chat.tokenizer.convert_ids_to_tokens(stop)
    console.notice(f"this base never learnt to stop at {marker}, so the template's tokens are trained too.")
    return chat.template_token_ids()


def _warn_of_what_gguf_leaves_out(chat: ChatFormat, source: ModelSource) -> None:
    """Ollama keeps a template outside the file, and no file says whether its model was taught to chat."""
    stop = chat.stop_ids()[0]
    if not chat.tokenizer.chat_template:
        console.notice("this GGUF file has no chat template. If the model has one, give it with --chat_template.")
    elif stop != source.text_config.eos_token_id and stop in source.eos_ids():
        marker = chat.tokenizer.convert_ids_to_tokens(stop)
        console.notice(
            f"answers end in {marker}, which is not this file's end of text. Only an instruction-tuned model has "
            "learnt to stop there. For another, pass --prompt_type alpaca."
        )


def _warn_of_weights_left_out(model: AdaptedModel) -> None:
    """Of those that cannot be quantized, or adapted."""
    anatomy = model.anatomy
    sizes = {name: anatomy.shapes[name].numel() for layer in anatomy.layers for name in anatomy.units[layer]}
    share = sum(sizes.get(name, 0) for name in model.weights.quantized) / sum(sizes.values())
    if model.precision.bits < 16 and share < _USUAL_QUANTIZED_SHARE:
        console.notice(f"only {share:.0%} of the layers' weights can be quantized. The rest stay in the compute type.")
    has_experts = any(".experts." in name for name in sizes)
    has_adaptable_experts = anatomy.stacks or any(".experts." in name for name in anatomy.linears)
    if has_experts and not has_adaptable_experts:
        console.notice("transformers runs this model's experts in a way of their own, so they get no adapter.")
