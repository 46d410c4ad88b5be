"""The GGUF files that an export was asked for: checked before the merge, then written and measured."""

import itertools
import shlex
from functools import cached_property, partial
from pathlib import Path

from nibbletune.base.frozen import FrozenWeights
from nibbletune.config.options import ExportOptions
from nibbletune.export.documents import GGUFEntry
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

_TEMPLATE_FILE = "chat_template.jinja"
_SPARE_BITS = 2  # Beyond those in a type's name, for its scales and the tensors that llama-quantize keeps wider.


def bytes_per_weight(kinds: tuple[str, ...]) -> float:
    """The most disk that GGUF files of these types take together, for each of the model's weights."""
    written = set(kinds)
    if _for_llama_quantize(kinds):
        written.add("f16")  # llama-quantize starts from it.
    return sum(_most_bits(kind) for kind in written) / 8


def require_programs(options: ExportOptions) -> None:
    """Refuse flags that need one of llama.cpp's programs, if it is missing."""
    lossy_kinds = _for_llama_quantize(options.gguf)
    if lossy_kinds:
        programs.require(programs.QUANTIZE, f"--gguf {lossy_kinds[0]}")
    if options.imatrix and not lossy_kinds:
        raise UsageError("--imatrix guides llama-quantize, so it needs a --gguf type such as q4_k_m.")
    if options.imatrix:
        programs.require(programs.IMATRIX, "--imatrix")


class GGUFFiles:
    """An export's GGUF files, of the merged model and of the adapter. Creating it refuses what cannot be written."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        """`folder` has the tokenizer's files already, and gets the Modelfile."""
        options = job.options
        self.job = job
        self.folder = folder
        self.name = job.destination.folder.name
        self.kinds = tuple(dict.fromkeys(options.gguf))  # The types of the model's files.
        try:
            family = Family(job.source.text_config)
            self.model_file = ModelFile(family, job.model, folder, job.device) if self.kinds else None
            self.adapter_file = AdapterFile(family, job.model) if options.gguf_adapter else None
        except Unsupported as unsupported:
            commands = "\n  ".join(_converter_commands(job))
            raise UsageError(
                f"we write no GGUF for {unsupported}. Export without --gguf and --gguf_adapter. "
                f"Then, with the scripts of llama.cpp's repository:\n  {commands}"
            ) from None

        self.server_check = None
        if self.model_file:
            if "q4_1" in self.kinds:
                self.model_file.refuse_inexact_q4_1()
            towers = job.model.anatomy.towers
            if towers:
                console.notice(f"a GGUF file holds the text model alone, without its {' and '.join(towers)}.")
            self._write_modelfile()
            if options.verify and ServerCheck.is_possible():
                self.server_check = ServerCheck(job)
        self.calibration_text = programs.calibration_text(options.imatrix, job) if options.imatrix else None

    def write(self, merged: FrozenWeights | None, verifier: Verifier | None) -> list[GGUFEntry]:
        """Write the files, and measure them if there is a verifier. Returns each file's entry for export.json."""
        entries = []
        if self.model_file and merged:
            self._write_models(self.model_file, merged)
            entries += self._model_entries(self.model_file, merged, verifier)
        if self.adapter_file:
            self._write_adapter(self.adapter_file)
            entries.append(self._adapter_entry(self.adapter_file, verifier))
        return entries

    def serving_commands(self) -> dict[str, str]:
        """The summary's rows that say how to serve the first model file, and the adapter."""
        commands = {}
        if self.kinds:
            model = self._final_path(self._path(self.kinds[0]).name)
            commands["serve it"] = shlex.join([server.PROGRAM, "--model", model, "--jinja"])
        if self.adapter_file:
            adapter = self._final_path(self._path("lora").name)
            command = [server.PROGRAM, "--model", "BASE.gguf", "--lora", adapter, "--jinja"]
            commands["serve adapter"] = shlex.join(command + self._flags_for_the_base())
        return commands

    def _write_modelfile(self) -> None:
        job = self.job
        text = modelfile.text(self._path(self.kinds[0]).name, job.chat, job.adapter.record, job.source)
        (self.folder / "Modelfile").write_text(text, encoding="utf-8")

    def _write_models(self, file: ModelFile, merged: FrozenWeights) -> None:
        """Write our own types, and have llama-quantize make the others from f16."""
        own_kinds = dict.fromkeys(kind if kind in OWN_TYPES else "f16" for kind in self.kinds)
        for kind in own_kinds:
            path = self._path(kind)
            console.say(f"Writing {path.name}" if kind in self.kinds else f"Writing {path.name} to quantize")
            file.write(path, kind, merged, self.job.chat, self.job.adapter.record)
        self._quantize(_for_llama_quantize(self.kinds))

    def _quantize(self, kinds: list[str]) -> None:
        source = self._path("f16")
        imatrix = None
        if self.calibration_text:
            console.say("Finding the weights that matter on the data in --imatrix")
            imatrix = self.folder / "imatrix.gguf"
            programs.write_imatrix(source, self.calibration_text, imatrix)
        for kind in kinds:
            console.say(f"Writing {self._path(kind).name}")
            programs.quantize(source, self._path(kind), kind, imatrix)
        if imatrix:
            imatrix.unlink(missing_ok=True)
        if "f16" not in self.kinds:
            source.unlink(missing_ok=True)

    def _model_entries(self, file: ModelFile, merged: FrozenWeights, verifier: Verifier | None) -> list[GGUFEntry]:
        entries = [self._entry(kind) for kind in self.kinds]
        if not verifier:
            return entries
        for kind, entry in zip(self.kinds, entries, strict=True):
            path = self._path(kind)
            console.say(f"Measuring {path.name}")
            distance = verifier.measure(merged, file.reader(path, merged))
            is_lossy = kind not in OWN_TYPES or not self.job.is_faithful
            verifier.judge_gguf(path.name, distance, is_lossy)
            entry |= _figures(distance, verifier)
        if self.server_check:
            counts_by_file = self._ask_llama_cpp(self.server_check, merged, verifier)
            for entry, counts in zip(entries, counts_by_file, strict=True):
                entry["llama_cpp"] = counts
        return entries

    def _ask_llama_cpp(self, check: ServerCheck, merged: FrozenWeights, verifier: Verifier) -> list[dict[str, int]]:
        """For each file, how many prompts got the trained ids, and how many answers are the merged model's too."""
        console.say("Asking llama.cpp for its ids and its answers")
        served_by_file = [check.run(self._path(kind)) for kind in self.kinds]
        distinct = list({answer for served in served_by_file for answer in served.answers if answer.ids})
        confirmed = set(itertools.compress(distinct, verifier.are_greedy(merged, distinct)))
        return [
            {"prompts": prompts, "answers": len(answers), "same_answers": len(confirmed.intersection(answers))}
            for prompts, answers in served_by_file
        ]

    def _write_adapter(self, file: AdapterFile) -> None:
        path = self._path("lora")
        console.say(f"Writing {path.name}")
        file.write(path)
        if self.job.chat.tokenizer.chat_template:
            file_name, template = self._adapter_template()
            (self.folder / file_name).write_text(template, encoding="utf-8")

    def _adapter_entry(self, file: AdapterFile, verifier: Verifier | None) -> GGUFEntry:
        """The file is checked on the weights that it was trained against, and measured on those that it will meet."""
        entry = self._entry("lora")
        if not verifier:
            return entry

        def distance_on(base: FrozenWeights) -> Distance:
            read_base = partial(base.read, device=self.job.device)
            return verifier.measure_on_base(file.reader(self._path("lora"), read_base))

        trained = self.job.trained_weights
        distance = distance_on(trained)
        verifier.judge_unrounded(distance)
        original = FrozenWeights(trained.source, Precision())
        if original.quantized != trained.quantized:
            distance = distance_on(original)
        return entry | _figures(distance, verifier)

    def _flags_for_the_base(self) -> list[str]:
        """Flags that override what the base's own GGUF file has: its template, and its rules for the BOS and spaces."""
        chat = self.job.chat
        run = self.job.adapter.record
        flags = []
        if chat.tokenizer.chat_template:
            file_name, _ = self._adapter_template()
            flags += ["--chat-template-file", self._final_path(file_name)]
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

    def _adapter_template(self) -> tuple[str, str]:
        """The name and the text of the template file to serve the adapter with."""
        trained = self.job.chat.tokenizer.get_chat_template()
        for_llama_cpp = self._prompting.template(trained)
        if for_llama_cpp == trained:
            return _TEMPLATE_FILE, trained
        return f"{self.name}.lora.jinja", for_llama_cpp  # transformers keeps its own under the usual name.

    def _entry(self, kind: str) -> GGUFEntry:
        path = self._path(kind)
        return {"type": kind, "file": path.name, "bytes": path.stat().st_size}

    def _path(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}.gguf"

    def _final_path(self, file_name: str) -> str:
        """Where the user finds a file, once the export has taken its place."""
        return str(Path(self.job.destination.output_dir, file_name))


def _for_llama_quantize(kinds: tuple[str, ...]) -> list[str]:
    return [kind for kind in kinds if kind not in OWN_TYPES]


def _most_bits(kind: str) -> int:
    """The most bits that a weight takes in a type. The first digit of a name such as q4_k_m or iq3_s tells."""
    if "f16" in kind:
        return 16
    return int(kind.lstrip("iq")[0]) + _SPARE_BITS


def _figures(distance: Distance, verifier: Verifier) -> dict[str, float]:
    """A file's distance, and the share of the fine-tune that it keeps."""
    kept = max(0.0, 1 - distance.kl / verifier.fine_tune_kl) if verifier.fine_tune_kl else 0.0
    return distance.figures() | {"kept": kept}


def _converter_commands(job: ExportJob) -> list[str]:
    """The commands that write the same files with llama.cpp's own scripts."""
    export = job.destination.output_dir.rstrip("/")
    f16_file = f"{export}.f16.gguf"  # The files go beside the export, so that it can still be replaced.
    commands = [["python", "convert_hf_to_gguf.py", export, "--outtype", "f16", "--outfile", f16_file]]
    for kind in job.options.gguf:
        if kind != "f16":
            commands.append([programs.QUANTIZE, f16_file, f"{export}.{kind}.gguf", kind])

    lora = job.model.lora_config
    # That script knows nothing else of an adapter, and would scale these wrongly or leave a part out.
    is_plain = not (
        lora.use_rslora or lora.use_dora or lora.use_qalora or lora.alpha_pattern or lora.trainable_token_indices
    )
    if job.options.gguf_adapter and is_plain:
        inputs = [str(job.adapter.folder), "--base", str(job.source.repository.folder)]
        commands.append(["python", "convert_lora_to_gguf.py", *inputs, "--outfile", f"{export}.lora.gguf"])
    return [shlex.join(command) for command in commands]
