"""The GGUF files that an export was asked for: checked before the merge, then written and measured."""

import itertools
import shlex
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nibbletune.base.frozen import FrozenWeights
from nibbletune.config.options import ExportOptions
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp import programs, server
from nibbletune.export.llama_cpp.adapter_file import AdapterFile
from nibbletune.export.llama_cpp.families import Family, Unsupported
from nibbletune.export.llama_cpp.model_file import OWN_TYPES, ModelFile
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.llama_cpp.server_check import ServerCheck
from nibbletune.export.ollama import modelfile
from nibbletune.export.verify import Distance, Verifier
from nibbletune.formats.precision import Precision
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter

_TEMPLATE = "chat_template.jinja"


def bytes_per_weight(kinds: tuple[str, ...]) -> float:
    """At most. A type's name says its bits, and llama-quantize keeps some tensors wider and starts from 16."""
    bits = {kind: 16 if "f16" in kind else int(kind.lstrip("iq")[0]) + 2 for kind in kinds}
    return sum((bits | ({"f16": 16} if _for_llama_quantize(kinds) else {})).values()) / 8


def require_programs(options: ExportOptions) -> None:
    if lossy := _for_llama_quantize(options.gguf):
        programs.require(programs.QUANTIZE, f"--gguf {lossy[0]}")
    if options.imatrix and not lossy:
        raise UsageError("--imatrix guides llama-quantize, so it needs a --gguf type such as q4_k_m.")
    if options.imatrix:
        programs.require(programs.IMATRIX, "--imatrix")


class GGUFFiles:
    """Creating them refuses what cannot be written. `folder` has the tokenizer's files by then."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        options = job.options
        model = job.model
        self.kinds = tuple(dict.fromkeys(options.gguf))
        self.run = job.adapter.record
        self.chat = job.chat
        self.folder = folder
        self.name = job.destination.folder.name
        self.device = job.device
        self.is_faithful = job.is_faithful
        try:
            family = Family(model.source.text_config)
            self.model_file = ModelFile(family, model, folder, job.device) if self.kinds else None
            self.adapter_file = AdapterFile(family, model) if options.gguf_adapter else None
        except Unsupported as what:
            commands = "\n  ".join(_converter_commands(options, job.adapter, model, job.destination.shown))
            raise UsageError(
                f"we write no GGUF for {what}. Export without --gguf and --gguf_adapter. "
                f"Then, with the scripts of llama.cpp's repository:\n  {commands}"
            ) from None
        if self.model_file and "q4_1" in self.kinds:
            self.model_file.refuse_inexact_q4_1()
        if self.kinds and model.anatomy.towers:
            console.notice(f"a GGUF file holds the text model alone, without its {' and '.join(model.anatomy.towers)}.")
        if self.kinds:
            for_ollama = modelfile.text(self._path(self.kinds[0]).name, job.chat, self.run, model.source)
            (folder / "Modelfile").write_text(for_ollama, encoding="utf-8")
        self.server_check = None
        if self.kinds and options.verify and ServerCheck.is_possible():
            self.server_check = ServerCheck(job.adapter, job.chat, model.source.context_length)
        self.calibration = options.imatrix and programs.calibration_text(
            options.imatrix, self.run, job.chat, job.adapter.hub
        )

    def write(self, merged: FrozenWeights | None, verifier: Verifier | None) -> list[dict[str, Any]]:
        """Returns each file's entry for export.json."""
        entries = self._write_models(self.model_file, merged, verifier) if self.model_file and merged else []
        return entries + ([self._write_adapter(self.adapter_file, verifier)] if self.adapter_file else [])

    def _write_models(self, file: ModelFile, merged: FrozenWeights, verifier: Verifier | None) -> list[dict[str, Any]]:
        lossy, entries = _for_llama_quantize(self.kinds), []
        for kind in dict.fromkeys("f16" if kind in lossy else kind for kind in self.kinds):
            console.say(f"Writing {self._path(kind).name}" + " to quantize" * (kind not in self.kinds))
            file.write(self._path(kind), kind, merged, self.chat, self.run)
        self._quantize(lossy)
        for kind in self.kinds:
            entries.append(_entry(path := self._path(kind), kind))
            if verifier:
                console.say(f"Measuring {path.name}")
                distance = verifier.measure(merged, file.reader(path, merged))
                verifier.judge_gguf(path.name, distance, is_lossy=kind in lossy or not self.is_faithful)
                entries[-1] |= _figures(distance, verifier)
        if verifier and self.server_check:
            for entry, served in zip(entries, self._ask_llama_cpp(self.server_check, merged, verifier), strict=True):
                entry["llama_cpp"] = served
        return entries

    def _ask_llama_cpp(self, check: ServerCheck, merged: FrozenWeights, verifier: Verifier) -> list[dict[str, int]]:
        """For each file: the prompts that got the trained ids, and the answers that are the merged model's own."""
        console.say("Asking llama.cpp for its ids and its answers")
        by_file = [check.run(self._path(kind)) for kind in self.kinds]
        distinct = list({answer for served in by_file for answer in served.answers if answer.ids})
        own = set(itertools.compress(distinct, verifier.are_greedy(merged, distinct)))
        return [
            {"prompts": prompts, "answers": len(answers), "same_answers": len(own.intersection(answers))}
            for prompts, answers in by_file
        ]

    def serving_commands(self, shown_folder: str) -> dict[str, str]:
        """For the first model, and for the adapter."""
        commands = {}
        if self.kinds:
            model = Path(shown_folder, self._path(self.kinds[0]).name)
            commands["serve it"] = shlex.join([server.PROGRAM, "--model", str(model), "--jinja"])
        if self.adapter_file:
            adapter = Path(shown_folder, self._path("lora").name)
            command = [server.PROGRAM, "--model", "BASE.gguf", "--lora", str(adapter), "--jinja"]
            commands["serve adapter"] = shlex.join(command + self._flags_for_the_base(shown_folder))
        return commands

    def _flags_for_the_base(self, shown_folder: str) -> list[str]:
        """The base's own GGUF file has the base's template, and the base's rules for the BOS and for spaces."""
        flags, prompting = [], self._prompting
        if self.chat.tokenizer.chat_template:
            name, _ = self._adapters_template()
            flags += ["--chat-template-file", str(Path(shown_folder, name))]
        if self.run and self.run.never_thinks:
            flags += ["--reasoning", "off"]
        turned_off = ["add_bos_token"] if self.chat.bos and not prompting.adds_bos else []
        if self.chat.encoder.adds_leading_space and not prompting.spaces.are_added:
            turned_off.append("add_space_prefix")
        if turned_off:
            flags += ["--override-kv", ",".join(f"tokenizer.ggml.{key}=bool:false" for key in turned_off)]
        return flags

    @cached_property
    def _prompting(self) -> Prompting:
        return Prompting.of(self.chat)

    def _adapters_template(self) -> tuple[str, str]:
        """The file's name and its text. Where llama.cpp needs a changed template, transformers keeps its own."""
        own = self.chat.tokenizer.get_chat_template()
        text = self._prompting.template(own)
        return (_TEMPLATE if text == own else f"{self.name}.lora.jinja"), text

    def _write_adapter(self, file: AdapterFile, verifier: Verifier | None) -> dict[str, Any]:
        """It is checked on the weights that it was trained against, and measured on those that it will meet."""
        console.say(f"Writing {(path := self._path('lora')).name}")
        file.write(path)
        if self.chat.tokenizer.chat_template:
            name, template = self._adapters_template()
            (self.folder / name).write_text(template, encoding="utf-8")
        if not verifier:
            return _entry(path, "lora")
        trained, original = verifier.trained, FrozenWeights(verifier.trained.source, Precision())
        distances = [
            verifier.measure_on_base(file.reader(path, partial(base.read, device=self.device)))
            for base in ([trained] if trained.quantized == original.quantized else [trained, original])
        ]
        verifier.judge_unrounded(distances[0])
        return _entry(path, "lora") | _figures(distances[-1], verifier)

    def _quantize(self, kinds: list[str]) -> None:
        source, imatrix = self._path("f16"), self.folder / "imatrix.gguf"
        if self.calibration:
            console.say("Finding the weights that matter on the data in --imatrix")
            programs.write_imatrix(source, self.calibration, imatrix)
        for kind in kinds:
            console.say(f"Writing {self._path(kind).name}")
            programs.quantize(source, self._path(kind), kind, imatrix if self.calibration else None)
        imatrix.unlink(missing_ok=True)
        if "f16" not in self.kinds:
            source.unlink(missing_ok=True)

    def _path(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}.gguf"


def _for_llama_quantize(kinds: tuple[str, ...]) -> list[str]:
    return [kind for kind in kinds if kind not in OWN_TYPES]


def _entry(path: Path, kind: str) -> dict[str, Any]:
    return {"type": kind, "file": path.name, "bytes": path.stat().st_size}


def _figures(distance: Distance, verifier: Verifier) -> dict[str, float]:
    return distance.figures() | {"kept": max(0.0, 1 - distance.kl / verifier.effect) if verifier.effect else 0.0}


def _converter_commands(options: ExportOptions, adapter: SavedAdapter, model: AdaptedModel, export: str) -> list[str]:
    """Their files go beside the export, which may then still be replaced."""
    export = export.rstrip("/")
    wide = f"{export}.f16.gguf"
    commands = [["python", "convert_hf_to_gguf.py", export, "--outtype", "f16", "--outfile", wide]]
    commands += [[programs.QUANTIZE, wide, f"{export}.{kind}.gguf", kind] for kind in options.gguf if kind != "f16"]
    lora = model.lora_config
    # That script knows nothing else of an adapter, and would scale these wrongly or leave a part out.
    is_plain = not (
        lora.use_rslora or lora.use_dora or lora.use_qalora or lora.alpha_pattern or lora.trainable_token_indices
    )
    if options.gguf_adapter and is_plain:
        paths = str(adapter.folder), "--base", str(model.source.repository.folder), "--outfile", f"{export}.lora.gguf"
        commands.append(["python", "convert_lora_to_gguf.py", *paths])
    return [shlex.join(command) for command in commands]
