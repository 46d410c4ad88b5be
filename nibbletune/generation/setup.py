"""The model that generate.py asks, and the prompt format that it was trained on. Only the last step reads weights."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from nibbletune import runs
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.processor import open_gallery
from nibbletune.base.repository import choose_revision
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import DecodingOptions, GenerateConfig, GenerateModelOptions, HubOptions, InputOptions
from nibbletune.data.chat.format import ChatFormat, remove_defaults
from nibbletune.data.readers.text import text_or_file
from nibbletune.devices import allocator
from nibbletune.engine import sampler_check, selfcheck
from nibbletune.engine.policy import Policy
from nibbletune.formats.precision import Precision, native_dtype, wide_enough
from nibbletune.generation.offloading import NOTHING_IN_HOST, plan_offloading
from nibbletune.generation.prompts import Prompt
from nibbletune.io import console, files
from nibbletune.memory.estimate import generation_overhead
from nibbletune.memory.kv_cache import GenerationBytes
from nibbletune.memory.offload import Offloader
from nibbletune.memory.weights import SHARE_FOR_COPIES, WeightSizes
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.runs import folders
from nibbletune.runs.record import Conventions, PromptFormat
from nibbletune.sampling.requests import PROMPT_TOKENS_AT_ONCE, Capacity
from nibbletune.vision.sight import Sight

_CHAT_TOKENS = 4096  # Room on the GPU for a chat, whose length is not known yet.


def open_base(options: GenerateModelOptions, hub: HubOptions) -> tuple[ModelSource, SavedAdapter | None]:
    """The base, and the adapter if there is one. With neither named, those of the newest finished run."""
    base = options.base_model
    adapter_name = options.lora_weights
    if base and not adapter_name:
        is_an_adapter = Path(base, runs.ADAPTER_CONFIG).is_file()
        if not is_an_adapter:
            repository = open_repository(base, hub, choose_revision(base, hub.revision))
            return ModelSource(repository), None
        adapter_name = base
        base = None
    adapter = SavedAdapter(adapter_name or str(folders.newest_finished()), hub)
    return adapter.open_base(base), adapter


def load_chat_format(options: InputOptions, source: ModelSource, adapter: SavedAdapter | None) -> ChatFormat:
    """The format that the run or the export recorded, with what the flags change."""
    if adapter:
        tokenizer = adapter.tokenizer(source)
        settings = adapter.prompt_format
        adapter.restore_template(tokenizer, source)
    else:
        record = source.export_record()
        conventions = record.conventions if record else Conventions()
        tokenizer = load_tokenizer(source.repository, conventions.follows_tokenizer_json)
        settings = record.prompt_format if record else PromptFormat()
        remove_defaults(tokenizer, settings)
    if options.system_prompt is not None:
        settings = replace(settings, system_prompt=text_or_file(options.system_prompt))
    if options.prompt_type != "auto":
        settings = replace(settings, prompt_type=options.prompt_type)
    variables = json.loads(options.chat_template_kwargs or "{}")
    max_pixels = options.max_pixels or (adapter.max_pixels if adapter else None)
    gallery = open_gallery(source, max_pixels, options.fetch_images)
    chat = ChatFormat(tokenizer, replace(settings, variables=settings.variables | variables), gallery)
    chat.warn_of_unread(variables)
    return chat


def empty_model(
    bits: int | None, source: ModelSource, adapter: SavedAdapter | None, device: torch.device
) -> AdaptedModel:
    """The model with no weights yet, in the precision that it will answer in."""
    precision = _choose_precision(bits, source, adapter, device)
    if adapter:
        return adapter.attach_to(source, precision, narrow_tables=True)
    return AdaptedModel(FrozenWeights(source, precision), narrow_tables=True)


def _choose_precision(
    asked_bits: int | None, source: ModelSource, adapter: SavedAdapter | None, device: torch.device
) -> Precision:
    """That of the adapter's run, but for what the device or --bits changes."""
    precision = adapter.precision() if adapter else Precision(quantizes_experts=True)
    if device.type == "cpu":  # Decoding there has kernels of its own, which are for float32.
        precision = replace(precision, dtype=torch.float32)
    elif precision.dtype != torch.float16:
        native = wide_enough(native_dtype(device), source.text_config.model_type)
        if precision.dtype == torch.bfloat16 and native == torch.float16:
            console.notice("the run was trained in bfloat16, which this GPU lacks, so it answers in float16.")
        precision = replace(precision, dtype=native)
    bits = source.held_bits(asked_bits)
    if bits and bits != precision.bits:
        is_foreign_adapter = adapter is not None and not adapter.record
        precision = replace(precision, bits=bits, qalora=False, quantizes_experts=not is_foreign_adapter)
    return precision


def show_model(
    source: ModelSource, model: AdaptedModel, adapter: SavedAdapter | None, chat: ChatFormat, compares: bool
) -> None:
    with_adapter = f" + {adapter.folder}" if adapter else ""
    console.say(f"{source.name} ({model.weights.description}){with_adapter}, prompt type {chat.settings.prompt_type}")
    replacements = model.weights.replacements
    if compares and replacements:
        console.notice(f"the base's answers also use {len(replacements)} tensors that were trained whole.")


def job_digest(model: AdaptedModel, adapter: SavedAdapter | None, prompts: list[Prompt], config: GenerateConfig) -> str:
    """A digest of all that decides the answers."""
    adapter_checksum = files.checksum(adapter.weights_path) if adapter else None
    decoding = replace(config.decoding, batch_size=1, max_memory=None)
    asked = [files.digest(prompt.ids, prompt.reference) for prompt in prompts]
    return files.digest(
        model.weights.identity(), model.precision, adapter_checksum, decoding, config.input.compare, asked
    )


def load_policy(
    model: AdaptedModel,
    adapter: SavedAdapter | None,
    chat: ChatFormat,
    prompts: list[Prompt],
    options: DecodingOptions,
    device: torch.device,
) -> tuple[Policy, Capacity]:
    """Read the weights, and leave a GPU room to answer these prompts, or for a chat if there are none."""
    lengths = [len(prompt.ids) + options.max_new_tokens for prompt in prompts] or [_CHAT_TOKENS]
    rows = min(len(lengths), options.batch_size)
    for_tokens = GenerationBytes.of(model.source, rows, max(lengths), model.precision.dtype)
    weights = WeightSizes(model, [device])
    limit = allocator.available(device, 1) * allocator.USABLE_SHARE
    if options.max_memory:
        limit = allocator.parse_size(options.max_memory)
    room = limit - generation_overhead(weights, device)
    plan = plan_offloading(weights, for_tokens, rows, room) if device.type == "cuda" else NOTHING_IN_HOST

    sight = _sight_for(model, chat, prompts, device)
    offloader = Offloader(model, device)
    model.load([device], after_unit=lambda unit: offloader.offload(unit, plan))
    if adapter:
        adapter.load_into(model)
    policy = Policy(model, device, offloader, sight)
    if device.type == "cuda":
        with model.precision.autocast(device):
            selfcheck.compile_dequantizing(policy)
    policy.own_loop = sampler_check.fastest_loop(policy, chat.tokenizer)

    spare = room - weights.on_device(plan)
    return policy, Capacity(rows, PROMPT_TOKENS_AT_ONCE[device.type], spare, copy_bytes=spare * SHARE_FOR_COPIES)


def _sight_for(model: AdaptedModel, chat: ChatFormat, prompts: list[Prompt], device: torch.device) -> Sight | None:
    """For prompts with pictures, and for a chat, which may get some."""
    if not chat.gallery:
        return None
    pictures = chat.gallery.pictures_in([token for prompt in prompts for token in prompt.ids])
    if prompts and not pictures:
        return None
    sight = Sight(model, chat.gallery, device)
    sight.prepare(pictures)
    return sight
