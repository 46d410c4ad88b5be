"""--gguf_adapter: the adapter's file, and all that llama.cpp and Ollama need to serve it on a file of its base."""

import shlex
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.families import Family
from nibbletune.export.calibration.quantizer import QuantizedWeights
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp import server
from nibbletune.export.llama_cpp.adapter_file import AdapterFile
from nibbletune.export.llama_cpp.gguf_files import file_name, refusing_unsupported
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.llama_cpp.server_check import ServerCheck
from nibbletune.export.ollama import modelfile
from nibbletune.export.server_files import Checks, FileEntry, ServerFiles
from nibbletune.export.streaming import StreamedModel
from nibbletune.formats.precision import Precision
from nibbletune.io import console

KIND = "lora"
_IN_OLLAMAS_OWN_ENGINE = ("gemma3", "mistral3", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
_TEMPLATE_FILE = "chat_template.jinja"


class GGUFAdapter(ServerFiles):
    """If the base is itself a GGUF file, the adapter is served and checked on that one."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        self.job = job
        self.folder = folder
        self.path = folder / file_name(job, KIND)
        self.base_parts = job.source.gguf_parts
        with refusing_unsupported(job):
            self.file = AdapterFile(Family(job.source.text_config), job.model)
        self.server_check = None
        if self.base_parts:
            self._write_modelfile()
            if job.options.verify and ServerCheck.is_possible():
                self.server_check = ServerCheck(job)

    def write(self, merged: FrozenWeights | None, quantized: QuantizedWeights) -> None:
        console.say(f"Writing {self.path.name}")
        self.file.write(self.path)
        if self.job.chat.tokenizer.chat_template:
            name, template = self._template()
            (self.folder / name).write_text(template, encoding="utf-8")

    def entries(self, merged: FrozenWeights | None, checks: Checks | None) -> list[FileEntry]:
        figures = self._figures(checks) if checks else {}
        return [{"type": KIND, "file": self.path.name, "bytes": self.path.stat().st_size} | figures]

    def serving_commands(self) -> dict[str, str]:
        base = str(self.base_parts[0]) if self.base_parts else "BASE.gguf"
        command = [server.PROGRAM, "--model", base, "--jinja", *self._flags(self.job.destination.final_path)]
        return {"serve adapter": shlex.join(command)}

    def _write_modelfile(self) -> None:
        if len(self.base_parts) > 1:
            console.notice(
                "Ollama reads no split file, so the adapter gets no Modelfile. llama-gguf-split --merge joins one."
            )
            return
        if self.file.family.name in _IN_OLLAMAS_OWN_ENGINE:
            console.notice(
                "Ollama 0.24 loads no adapter for this family. Serve it with llama-server, or merge it with --gguf."
            )
        name = f"{modelfile.NAME}.{KIND}" if self.job.options.gguf else modelfile.NAME
        modelfile.write(self.folder / name, self.job, str(self.base_parts[0]), adapter=f"./{self.path.name}")

    def _figures(self, checks: Checks) -> FileEntry:
        """The file is checked on the weights that it was trained against, and measured on those that it will meet."""
        job = self.job
        verifier = checks.verifier
        trained = job.trained_weights
        model = self._on(trained)
        distance = verifier.measure(model)
        verifier.judge_unrounded(distance)
        original = FrozenWeights(trained.source, Precision())
        if not job.source.quantization and trained.quantized:
            model = self._on(original)
            distance = verifier.measure(model)
        figures = verifier.figures(distance) | (checks.held_out.distance(model) if checks.held_out else {})
        if not self.server_check:
            return figures
        flags = self._flags(lambda name: str(self.folder / name))
        return figures | self.server_check.figures(self.base_parts, flags, StreamedModel.unmerged(job), checks)

    def _on(self, base: FrozenWeights) -> StreamedModel:
        device = self.job.device
        return StreamedModel.of(base, device, self.file.reader(self.path, partial(base.read, device=device)))

    def _flags(self, locate: Callable[[str], str]) -> list[str]:
        """With those that override what the base's own file has: its template, and its rules for the BOS and spaces."""
        chat = self.job.chat
        run = self.job.adapter.record
        flags = ["--lora", locate(self.path.name)]
        if chat.tokenizer.chat_template:
            name, _ = self._template()
            flags += ["--chat-template-file", locate(name)]
        if run and run.never_thinks:
            flags += ["--reasoning", "off"]

        turned_off = []
        if chat.bos and not self._prompting.adds_bos:
            turned_off.append("add_bos_token")
        if chat.encoder.adds_leading_space and not self._prompting.spaces.are_added:
            turned_off.append("add_space_prefix")
        if turned_off:
            flags += ["--override-kv", ",".join(f"tokenizer.ggml.{key}=bool:false" for key in turned_off)]
        return flags

    @cached_property
    def _prompting(self) -> Prompting:
        return Prompting.of(self.job.chat)

    def _template(self) -> tuple[str, str]:
        """The name and the text of the template file to serve the adapter with."""
        trained = self.job.chat.tokenizer.get_chat_template()
        for_llama_cpp = self._prompting.template(trained)
        if for_llama_cpp == trained:
            return _TEMPLATE_FILE, trained
        return self.path.with_suffix(".jinja").name, for_llama_cpp  # transformers keeps its own under the usual name.
