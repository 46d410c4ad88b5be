"""All of an export's files for servers together: what they need, their one quantizing pass, and their checks."""

from pathlib import Path
from tempfile import TemporaryDirectory

from nibbletune.base.frozen import FrozenWeights
from nibbletune.config.options import ExportOptions
from nibbletune.data.dataset import Data
from nibbletune.export import w4a16
from nibbletune.export.calibration.quantizer import QuantizedWeights, Quantizer
from nibbletune.export.calibration.texts import Calibration
from nibbletune.export.held_out import HeldOut
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp import gguf_files
from nibbletune.export.llama_cpp.gguf_adapter import GGUFAdapter
from nibbletune.export.rows import Missing, Rows
from nibbletune.export.scorer import Scorer
from nibbletune.export.server_files import Checks, FileEntry, ServerFiles
from nibbletune.export.verify import Verifier
from nibbletune.io import console


def bytes_per_weight(options: ExportOptions) -> float:
    """The most disk that they take while they are written, for each of the model's weights."""
    return gguf_files.bytes_per_weight(options.gguf) + (w4a16.BYTES_PER_WEIGHT if options.compressed_tensors else 0)


class Outputs:
    """Creating it reads the rows, and refuses what cannot be written. There may be no such files."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        options = job.options
        self.job = job
        self.folder = folder
        rows = Rows(job)
        self.kinds: list[ServerFiles] = []
        if options.gguf:
            self.kinds.append(gguf_files.GGUFFiles(job, folder, rows))
        if options.gguf_adapter:
            self.kinds.append(GGUFAdapter(job, folder))
        if options.compressed_tensors:  # Last, since it takes the merged weights' place.
            self.kinds.append(w4a16.W4A16(job, folder))

        self.calibration = None
        if any(kind.needs_calibration for kind in self.kinds):
            self.calibration = Calibration.of(rows, options.calibration_data or options.imatrix)
        elif options.calibration_data:
            console.notice("--calibration_data has no effect: it is for q4_0 to q6_k, and for --compressed_tensors.")
        data = _with_held_out_rows(rows) if self.kinds and options.verify else None
        self.held_out = HeldOut(rows, data.eval_set) if data else None
        self.scorer = Scorer(rows, data) if data else None
        if options.val_metrics and not data:
            console.notice("--val_metrics has no effect: no file for a server is measured on held-out rows.")

    def write(self, merged: FrozenWeights | None, verifier: Verifier | None) -> list[FileEntry]:
        """Write the files, and measure them if there is a verifier. Returns their entries for export.json."""
        with TemporaryDirectory(dir=self.folder) as scratch:
            quantized = QuantizedWeights(Path(scratch))
            if merged and self.calibration:
                console.say(f"Quantizing with {self.calibration.description}")
                wanted = [each for kind in self.kinds for each in kind.wanted(merged)]
                Quantizer(merged, wanted, quantized, self.job.device).run(self.calibration)
            for kind in self.kinds:
                kind.write(merged, quantized)
        checks = Checks(verifier, self.held_out, self.scorer) if verifier else None
        return [entry for kind in self.kinds for entry in kind.entries(merged, checks)]

    def serving_commands(self) -> dict[str, str]:
        return {name: command for kind in self.kinds for name, command in kind.serving_commands().items()}


def _with_held_out_rows(rows: Rows) -> Data | None:
    data = rows.as_trained
    if isinstance(data, Missing):
        console.notice(f"{data.reason}, so nothing is measured on held-out rows.")
        return None
    return data if len(data.eval_set) else None
