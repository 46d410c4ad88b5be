"""The model that generate.py asks, and the prompt format that it was trained on. Only the last step reads weights."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from nibbletune import runs
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository, choose_revision
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import AdapterOptions, GenerateModelOptions, HubOptions, InputOptions
from nibbletune.data.chat.format import ChatFormat, remove_defaults
from nibbletune.data.readers.text import text_or_file
from nibbletune.devices import allocator
from nibbletune.engine import selfcheck
from nibbletune.engine.policy import Policy
from nibbletune.formats.precision import Precision, default_dtype, wide_enough
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.memory.estimate import MemoryEstimator
from nibbletune.memory.kv_cache import GenerationBytes
from nibbletune.memory.offload import Offloader
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.runs import folders
from nibbletune.runs.record import Conventions, PromptFormat


def open_base(options: GenerateModelOptions, hub: HubOptions) -> tuple[ModelSource, SavedAdapter | None]:
    base, adapter_name = options.base_model, options.lora_weights
    if base and not adapter_name:
        if not Path(base, runs.ADAPTER_CONFIG).is_file():
            return ModelSource(Repository(base, hub, choose_revision(base, hub.revision))), None
        base, adapter_name = None, base  # An adapter was given as the model.
    adapter = SavedAdapter(adapter_name or str(folders.newest_finished()), hub)
    return adapter.open_base(base), adapter


def load_chat_format(options: InputOptions, source: ModelSource, adapter: SavedAdapter | None) -> ChatFormat:
    if adapter:
        tokenizer, settings = adapter.tokenizer(source), adapter.prompt_format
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
    chat = ChatFormat(tokenizer, replace(settings, variables=settings.variables | variables))
    chat.warn_of_unread(variables)
    return chat


def empty_model(
    bits: int | None, source: ModelSource, adapter: SavedAdapter | None, device: torch.device
) -> AdaptedModel:
    precision = adapter.precision() if adapter else Precision(quantizes_experts=True)
    if precision.dtype != torch.float16 or device.type == "cpu":
        native = wide_enough(default_dtype(device), source.text_config.model_type)
        if (precision.dtype, native) == (torch.bfloat16, torch.float16):
            console.notice("the run was trained in bfloat16, which this GPU lacks, so it answers in float16.")
        precision = replace(precision, dtype=native)
    if (bits := source.held_bits(bits)) and bits != precision.bits:
        precision = replace(precision, bits=bits, qalora=False, quantizes_experts=not adapter or bool(adapter.record))
    return adapter.attach_to(source, precision) if adapter else AdaptedModel(FrozenWeights(source, precision))


def load_policy(
    model: AdaptedModel, adapter: SavedAdapter | None, rows: int, length: int, device: torch.device
) -> Policy:
    """For at most so many rows of that length at once."""
    plan = _plan(model, rows, length, device) if device.type == "cuda" else MemoryPlan(0)
    offloader = Offloader(model, device)
    model.load([device], after_unit=lambda unit: offloader.offload(unit, plan))
    if adapter:
        adapter.load_into(model)
    policy = Policy(model, device, offloader)
    if device.type == "cuda":
        with model.precision.autocast(device):
            selfcheck.compile_dequantizing(policy)
    return policy


def _plan(model: AdaptedModel, rows: int, length: int, device: torch.device) -> MemoryPlan:
    """As few weights in host memory as leave room for these tokens; failing that, for all but their keys and values."""
    estimator, layers = MemoryEstimator(model, AdapterOptions(), "adamw", [device], False), len(model.layers)
    room = allocator.available(device, 1) * allocator.USABLE_SHARE - estimator.for_generation()
    cache, working = GenerationBytes.of(model.source, rows, length, model.precision.dtype)
    offloading = (MemoryPlan(0, 0, model.can_offload_embedding, False, count) for count in range(layers + 1))
    plans = [MemoryPlan(0), *offloading]
    fitting = (
        plan for beside in (cache + working, working) for plan in plans if estimator.weights(plan) + beside <= room
    )
    plan = next(fitting, plans[-1])
    if plan.host_layers:
        needed, free = estimator.in_host(plan, 0, 1), allocator.available(torch.device("cpu"), 1)
        if needed > free:
            raise UsageError(
                f"to fit the GPU, this model needs about {console.size(needed)} of host memory, and "
                f"{console.size(free)} is free. Try --bits 4, or a larger machine."
            )
        console.notice(
            f"to fit the GPU, {plan.host_layers} of {layers} layers are copied from host memory for every token."
        )
    return plan
