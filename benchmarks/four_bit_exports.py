"""Held-out loss before and after export: 16-bit LoRA, QLoRA, QLoRA quantized again, and QA-LoRA.

    python benchmarks/four_bit_exports.py WORK_DIR --data_path DATA --max_steps 40 --val_set_size 64

The flags go to every run. Exports are scored in float32 from the values that their files hold.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

import export_hf_checkpoint
import finetune
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions
from nibbletune.export.llama_cpp.families import Family
from nibbletune.export.llama_cpp.model_file import ModelFile
from nibbletune.formats.precision import Precision
from nibbletune.model.adapted import AdaptedModel


def main() -> None:
    work, flags, rows = Path(sys.argv[1]), sys.argv[2:], []

    def train(name: str, *more: str) -> dict[str, float]:
        if not (work / name / "run.json").exists():
            assert finetune.main([*flags, f"--output_dir={work / name}", *more]) == 0
        return json.loads((work / name / "run.json").read_text())["results"]

    def export(name: str, *more: str) -> Path:
        folder = work / f"{name}.export"
        assert (
            export_hf_checkpoint.main(
                [f"--lora_weights={work / name}", f"--output_dir={folder}", "--overwrite_output_dir", *more]
            )
            == 0
        )
        return folder

    def score(label: str, run: dict[str, float], folder: Path, bits: int = 16) -> None:
        after = train(f"score {label}", f"--base_model={folder}", f"--bits={bits}", "--do_train=False")["eval_loss"]
        rows.append(f"| {label} | {run['eval_loss_before']:.4f} | {run['eval_loss']:.4f} | {after:.4f} |")

    def rewrite(folder: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Path:
        path = folder / "model.safetensors"
        tensors = {name: change(name, tensor.float()) for name, tensor in load_file(path).items()}
        path.unlink()
        save_file(tensors, path, {"format": "pt"})
        return folder

    def to_q4_1(name: str, tensor: torch.Tensor) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType.Q4_1
        return (
            torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
            if "proj.weight" in name
            else tensor
        )

    score("16-bit LoRA, merged", train("lora", "--bits=16"), export("lora"))
    run, folder = train("qlora"), export("qlora")
    score("NF4 QLoRA, merged to 16 bits", run, folder)
    score("NF4 QLoRA, merged and quantized to NF4 again", run, folder, bits=4)
    score("NF4 QLoRA, merged and quantized to Q4_1", run, rewrite(folder, to_q4_1))
    run, folder = train("qalora", "--qalora"), export("qalora", "--gguf=q4_1")
    merged, cpu = FrozenWeights(ModelSource(Repository(str(folder), HubOptions())), Precision()), torch.device("cpu")
    file = ModelFile(Family(merged.source.text_config), AdaptedModel(merged), folder, cpu)
    read = file.reader(next(folder.glob("*.gguf")), merged)
    score("QA-LoRA, exported to Q4_1", run, rewrite(folder, lambda name, _: read(name)))
    print("| | untrained | trained | exported |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
