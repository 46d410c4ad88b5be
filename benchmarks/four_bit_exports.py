"""Held-out loss before and after export: 16-bit LoRA, QLoRA, QLoRA quantized again, and QA-LoRA.

    python benchmarks/four_bit_exports.py WORK_DIR --data_path DATA --max_steps 40 --val_set_size 64

The flags go to every run. Exports are scored in float32 from the values that their files hold.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import torch
from markdown_table import print_headings, print_row
from safetensors.torch import load_file, save_file

import export_hf_checkpoint
import finetune
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.families import Family
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions
from nibbletune.export.llama_cpp.model_file import ModelFile
from nibbletune.formats.precision import Precision
from nibbletune.model.adapted import AdaptedModel


@dataclass
class Experiment:
    """Runs and their exports in one folder, and the table of their losses."""

    folder: Path
    flags: list[str]  # For every run.
    rows: list[list[str]] = field(default_factory=list)

    def train(self, name: str, *more_flags: str) -> dict[str, float]:
        """A run's results. One that is there already is not trained again."""
        run = self.folder / name
        if not (run / "run.json").exists():
            status = finetune.main([*self.flags, f"--output_dir={run}", *more_flags])
            assert status == 0
        return json.loads((run / "run.json").read_text())["results"]

    def export(self, name: str, *more_flags: str) -> Path:
        export = self.folder / f"{name}.export"
        flags = [f"--lora_weights={self.folder / name}", f"--output_dir={export}", "--overwrite_output_dir"]
        status = export_hf_checkpoint.main([*flags, *more_flags])
        assert status == 0
        return export

    def score(self, label: str, results: dict[str, float], export: Path, bits: int = 16) -> None:
        """Add a row to the table: a run's losses before and after training, and that of its export in `bits`."""
        exported = self.train(f"score {label}", f"--base_model={export}", f"--bits={bits}", "--do_train=False")
        losses = [results["eval_loss_before"], results["eval_loss"], exported["eval_loss"]]
        self.rows.append([label, *(f"{loss:.4f}" for loss in losses)])


def rewrite(export: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    """Replace each of an export's tensors with what `change` makes of its name and its values in float32."""
    path = export / "model.safetensors"
    tensors = {name: change(name, tensor.float()) for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def rounded_to_q4_1(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if "proj.weight" not in name:
        return tensor
    kind = gguf.GGMLQuantizationType.Q4_1
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


def rewrite_from_gguf(export: Path) -> None:
    """Give an export's tensors the values that its GGUF file holds."""
    merged = FrozenWeights(ModelSource(Repository(str(export), HubOptions())), Precision())
    file = ModelFile(Family(merged.source.text_config), AdaptedModel(merged), export, torch.device("cpu"))
    (path,) = export.glob("*.gguf")
    read = file.reader(path, merged)
    rewrite(export, lambda name, _: read(name))


def main() -> None:
    experiment = Experiment(Path(sys.argv[1]), flags=sys.argv[2:])

    results = experiment.train("lora", "--bits=16")
    export = experiment.export("lora")
    experiment.score("16-bit LoRA, merged", results, export)

    results = experiment.train("qlora")
    export = experiment.export("qlora")
    experiment.score("NF4 QLoRA, merged to 16 bits", results, export)
    experiment.score("NF4 QLoRA, merged and quantized to NF4 again", results, export, bits=4)
    rewrite(export, rounded_to_q4_1)
    experiment.score("NF4 QLoRA, merged and quantized to Q4_1", results, export)

    results = experiment.train("qalora", "--qalora")
    export = experiment.export("qalora", "--gguf=q4_1")
    rewrite_from_gguf(export)
    experiment.score("QA-LoRA, exported to Q4_1", results, export)

    print_headings("", "untrained", "trained", "exported")
    for row in experiment.rows:
        print_row(*row)


if __name__ == "__main__":
    main()
