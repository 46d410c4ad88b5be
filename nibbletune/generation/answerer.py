"""The model that generate.py asks, with the prompt format that it was trained on."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibbletune import console, runs
from nibbletune.data import templates
from nibbletune.data.decoding import text_or_file
from nibbletune.data.encoder import Encoder
from nibbletune.data.messages import Conversation
from nibbletune.errors import BadRow, UsageError
from nibbletune.model import adapter_files, adapters, selfcheck
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.base import Base, load_tokenizer
from nibbletune.model.decoding import Answer, Decoder
from nibbletune.model.devices import default_device
from nibbletune.model.loader import LazyModel
from nibbletune.model.precision import Precision, default_dtype
from nibbletune.options import GenerateOptions


class Answerer:
    """Reads no weights until `load`, so that bad input is found first."""

    def __init__(self, options: GenerateOptions) -> None:
        self.options, self.device = options, default_device()
        name, base_name = options.lora_weights, options.base_model
        if base_name and not name and Path(base_name, runs.ADAPTER_CONFIG).is_file():
            name, base_name = base_name, None
        self.adapter = SavedAdapter(name or str(runs.newest_finished()), options) if name or not base_name else None
        if self.adapter:
            base = self.adapter.base(base_name)
            tokenizer, record, precision = self.adapter.tokenizer(base), self.adapter.record, self.adapter.precision()
            self.adapter.restore_template(tokenizer, base)
        elif options.compare:
            raise UsageError("--compare turns an adapter off and on, so it needs --lora_weights.")
        else:
            base = Base(str(base_name), options)
            exported = base.file(runs.EXPORT)
            record = (runs.read_record(exported.parent, runs.EXPORT) if exported else None) or {}
            tokenizer, precision = load_tokenizer(base.name, options), Precision()
            templates.remove_default_system(tokenizer, runs.prompt_format(record)[1])
        if options.bits and base.quantization and options.bits != base.quantization["bits"]:
            raise UsageError(
                f"--bits {options.bits} conflicts with a base stored in {base.quantization['bits']} bits. Leave it out."
            )
        native = default_dtype(self.device)
        if (precision.dtype, native) == (torch.bfloat16, torch.float16):
            console.notice("the run was trained in bfloat16, which this GPU lacks, so it answers in float16.")
        if precision.dtype != torch.float16 or self.device.type == "cpu":
            precision = replace(precision, dtype=native)
        if options.bits and options.bits != precision.bits:
            precision = replace(precision, bits=options.bits, qalora=False)
        self.lazy = self.adapter.on(base, precision) if self.adapter else LazyModel(base, precision)

        trained_type, system_prompt = runs.prompt_format(record)
        if options.system_prompt is not None:
            system_prompt = text_or_file(options.system_prompt)
        self.encoder = Encoder(
            tokenizer, trained_type if options.prompt_type == "auto" else options.prompt_type, system_prompt
        )
        self.decoder = Decoder(base, self.encoder, self.device, options.stop, **_sampling(options))
        self._tokens, self._seconds, self._cut = 0, 0.0, 0

    def load(self) -> None:
        lazy, adapter = self.lazy, self.adapter
        with_adapter = f" + {adapter.folder}" if adapter else ""
        held = f"{lazy.base.quantization.get('bits', lazy.precision.bits)}-bit"
        console.say(f"{lazy.base.name} ({held}){with_adapter}, prompt type {self.encoder.prompt_type}")
        if adapter and adapter.record.get("base_fingerprint") not in (None, lazy.weights.fingerprint()):
            console.notice("this base does not have the weights that the adapter was trained on.")
        if self.options.compare and lazy.replacements:
            console.notice(f"the base's answers also use {len(lazy.replacements)} tensors that were trained whole.")
        adapters.load(lazy, [self.device])
        if adapter:
            adapter_files.assign(lazy, adapter.tensors)
        if self.device.type == "cuda":
            with lazy.precision.autocast(self.device):
                selfcheck.compile_dequantizing(lazy.model)
        torch.seed() if self.options.seed is None else torch.manual_seed(self.options.seed)

    def answer(self, rows: list[Conversation], show: Callable[[str], None] | None = None) -> list[dict[str, Any]]:
        """For each row: `answer`, `finished`, and with --compare `base_answer`."""
        try:
            prompts = [self.encoder.prompt(row) for row in rows]
        except BadRow as fault:
            raise UsageError(f"this prompt cannot be used: {fault}.") from None
        results = [{"answer": answer.text, "finished": answer.stopped} for answer in self._generate(prompts, show)]
        if self.options.compare:
            with self.lazy.peft.disable_adapter():
                for result, answer in zip(results, self._generate(prompts, None), strict=True):
                    result["base_answer"] = answer.text
        return results

    def report_speed(self) -> None:
        if self._cut:
            console.notice(f"{console.counted(self._cut, 'answer')} hit the length limit; see --max_new_tokens.")
        console.say(f"{console.counted(self._tokens, 'token')} at {self._tokens / self._seconds:.1f} tokens/s")
        self._tokens, self._seconds, self._cut = 0, 0.0, 0

    def _generate(self, prompts: list[list[int]], show: Callable[[str], None] | None) -> list[Answer]:
        started = time.perf_counter()
        with self.lazy.precision.autocast(self.device):
            answers = self.decoder.answer(self.lazy.model, prompts, self.options.max_new_tokens, show)
        self._seconds += time.perf_counter() - started
        self._tokens += sum(answer.tokens for answer in answers)
        self._cut += sum(not answer.stopped for answer in answers)
        return answers


def _sampling(options: GenerateOptions) -> dict[str, Any]:
    settings: dict[str, Any] = {"do_sample": options.temperature > 0, "repetition_penalty": options.repetition_penalty}
    if options.temperature:
        return settings | {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}
    for name in sorted(options.given & {"top_p", "top_k"}):
        console.notice(f"--{name} has no effect at --temperature 0.")
    return settings
