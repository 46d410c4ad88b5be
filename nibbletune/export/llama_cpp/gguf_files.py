"""The GGUF files of the merged model: checked before the merge, then written and measured."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.families import Family, Unsupported
from nibbletune.config.options import ExportOptions
from nibbletune.export.calibration.quantizer import QuantizedWeights, Wanted
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp import mixes, programs, server
from nibbletune.export.llama_cpp.model_file import EXACT_TYPES, OWN_TYPES, ModelFile
from nibbletune.export.llama_cpp.picture_check import PictureCheck
from nibbletune.export.llama_cpp.projector_file import ProjectorFile, has_trained_on_pictures
from nibbletune.export.llama_cpp.server_check import ServerCheck
from nibbletune.export.ollama import modelfile
from nibbletune.export.rows import Rows
from nibbletune.export.server_files import Checks, FileEntry, ServerFiles
from nibbletune.export.streaming import StreamedModel
from nibbletune.io import console
from nibbletune.io.errors import UsageError

_SPARE_BITS = 2  # Beyond those in a type's name, for its scales and the tensors that are kept wider.


def bytes_per_weight(kinds: tuple[str, ...]) -> float:
    """The most disk that GGUF files of these types take while they are written, for each of the model's weights."""
    written = set(kinds)
    if _for_llama_quantize(kinds):
        written.add("f16")  # llama-quantize starts from it.
    waiting = written & mixes.USUAL_BLOCKS.keys()  # Their blocks are on disk before their files are.
    return sum(map(_most_bits, [*written, *waiting])) / 8


def require_programs(options: ExportOptions) -> None:
    """Refuse flags that need one of llama.cpp's programs, if it is missing."""
    its_kinds = _for_llama_quantize(options.gguf)
    if its_kinds:
        programs.require(programs.QUANTIZE, f"--gguf {its_kinds[0]}")
    if options.imatrix and set(options.gguf) <= set(EXACT_TYPES):
        raise UsageError("--imatrix guides quantizing, so it needs a --gguf type such as q3_k_m.")
    if options.imatrix and its_kinds:
        programs.require(programs.IMATRIX, "--imatrix")


@contextmanager
def refusing_unsupported(job: ExportJob) -> Iterator[None]:
    try:
        yield
    except Unsupported as unsupported:
        commands = "\n  ".join(_converter_commands(job))
        raise UsageError(
            f"we write no GGUF for {unsupported}. Export without --gguf and --gguf_adapter. "
            f"Then, with the scripts of llama.cpp's repository:\n  {commands}"
        ) from None


def file_name(job: ExportJob, kind: str) -> str:
    return f"{job.destination.folder.name}.{kind}.gguf"


class GGUFFiles(ServerFiles):
    """A file for each type of --gguf, and one projector file for all of them if the model sees."""

    def __init__(self, job: ExportJob, folder: Path, rows: Rows) -> None:
        """`folder` has the tokenizer's and the processor's files already, and gets the Modelfile."""
        options = job.options
        self.job = job
        self.folder = folder
        self.kinds = tuple(dict.fromkeys(options.gguf))
        with refusing_unsupported(job):
            self.file = ModelFile(Family(job.source.text_config), job.model, folder, job.device)
        if "q4_1" in self.kinds:
            self.file.refuse_inexact_q4_1()
        self.projector = ProjectorFile.if_possible(job, folder)
        projector = f"./{self.projector.path.name}" if self.projector else None
        modelfile.write(folder / modelfile.NAME, job, f"./{file_name(job, self.kinds[0])}", projector=projector)
        self.server_check = ServerCheck(job) if options.verify and ServerCheck.is_possible() else None
        self.picture_check = None
        if self.projector and has_trained_on_pictures(job):
            self.projector.note_differences(job.chat.tokenizer)
            if self.server_check:
                self.picture_check = PictureCheck(job, folder)
        self.imatrix_text = None
        if options.imatrix and _for_llama_quantize(self.kinds):
            self.imatrix_text = programs.imatrix_text(options.imatrix, rows)

    @property
    def needs_calibration(self) -> bool:
        return any(kind in mixes.USUAL_BLOCKS for kind in self.kinds)

    def wanted(self, merged: FrozenWeights) -> list[Wanted]:
        return [wanted for kind in self.kinds for wanted in self.file.wanted(kind, merged.anatomy.tied)]

    def write(self, merged: FrozenWeights | None, quantized: QuantizedWeights) -> None:
        """Write our own types, and have llama-quantize make the others from f16."""
        assert merged
        own_kinds = dict.fromkeys(kind if kind in OWN_TYPES else "f16" for kind in self.kinds)
        placeholder = self.projector.tower.placeholder if self.projector else None
        for kind in own_kinds:
            path = self._path(kind)
            console.say(f"Writing {path.name}" if kind in self.kinds else f"Writing {path.name} to quantize")
            self.file.write(path, kind, merged, quantized, self.job.chat, self.job.adapter.record, placeholder)
        self._quantize(_for_llama_quantize(self.kinds))
        if self.projector:
            console.say(f"Writing {self.projector.path.name}")
            self.projector.write(merged)

    def entries(self, merged: FrozenWeights | None, checks: Checks | None) -> list[FileEntry]:
        assert merged
        entries = []
        for kind in self.kinds:
            path = self._path(kind)
            figures = self._figures(kind, merged, checks) if checks else {}
            entry = {"type": kind} | _name_and_size(path)
            if self.projector:
                entry["mmproj"] = _name_and_size(self.projector.path)
            entries.append(entry | figures)
        return entries

    def serving_commands(self) -> dict[str, str]:
        final_path = self.job.destination.final_path
        command = [server.PROGRAM, "--model", final_path(file_name(self.job, self.kinds[0])), "--jinja"]
        if not self.projector:
            return {"serve it": shlex.join(command)}
        projector = final_path(self.projector.path.name)
        return {"projector": projector, "serve it": shlex.join(command + self.projector.flags(projector))}

    def _quantize(self, kinds: list[str]) -> None:
        source = self._path("f16")
        imatrix = None
        if self.imatrix_text:
            console.say("Finding the weights that matter on the data in --imatrix")
            imatrix = self.folder / "imatrix.gguf"
            programs.write_imatrix(source, self.imatrix_text, imatrix)
        for kind in kinds:
            console.say(f"Writing {self._path(kind).name}")
            programs.quantize(source, self._path(kind), kind, imatrix)
        if imatrix:
            imatrix.unlink(missing_ok=True)
        if "f16" not in self.kinds:
            source.unlink(missing_ok=True)

    def _figures(self, kind: str, merged: FrozenWeights, checks: Checks) -> FileEntry:
        job = self.job
        path = self._path(kind)
        console.say(f"Measuring {path.name}")
        model = StreamedModel.of(merged, job.device, self.file.reader(path, merged))
        figures = checks.distances(path.name, model, is_lossy=kind not in EXACT_TYPES or not job.is_faithful)
        if self.server_check:
            flags = self.projector.flags(str(self.projector.path)) if self.projector else []
            picture = self.picture_check if kind == self.kinds[0] else None  # All types share the projector.
            figures |= self.server_check.figures([path], flags, StreamedModel.of(merged, job.device), checks, picture)
        return figures if "answered_by" in figures else figures | checks.scores_without_server(path)

    def _path(self, kind: str) -> Path:
        return self.folder / file_name(self.job, kind)


def _name_and_size(path: Path) -> FileEntry:
    return {"file": path.name, "bytes": path.stat().st_size}


def _for_llama_quantize(kinds: tuple[str, ...]) -> list[str]:
    return [kind for kind in kinds if kind not in OWN_TYPES]


def _most_bits(kind: str) -> int:
    """The most bits that a weight takes in a type. The first digit of a name such as q4_k_m or iq3_s tells."""
    if "f16" in kind:
        return 16
    return int(kind.lstrip("iq")[0]) + _SPARE_BITS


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
