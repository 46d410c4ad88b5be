"""A run in each GGUF type, ours beside llama-quantize's: size, distance from the trained model, and served answers.

    python benchmarks/gguf_types.py RUN WORK_DIR --rows test.jsonl --text wiki.txt --types q4_0 q4_k_m

The rows have a `question` and an `answer`, and none was trained. Distances are the KL divergence over the whole
vocabulary, of stock transformers with the values that the `gguf` package reads. The answers are Ollama's, as
conda-forge's llama-server is too slow on a CPU. Ollama and llama.cpp's programs must be on PATH.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
from markdown_table import print_headings, print_row
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import export_hf_checkpoint
from nibbletune.base.llama_cpp.families import Family
from nibbletune.config.options import ExportConfig
from nibbletune.export.job import ExportJob, prepare_export
from nibbletune.export.llama_cpp import programs
from nibbletune.export.llama_cpp.model_file import ModelFile
from nibbletune.export.rows import Rows

_ANSWER_TOKENS = 24
_PASSAGE_TOKENS = 256
_ROWS_AT_ONCE = 16


class Meter:
    """The merged model in transformers, and its outputs. Each file's values then take the place of its own."""

    def __init__(self, job: ExportJob, export: Path, rows: list[dict[str, str]], text: str, passages: int) -> None:
        self.job = job
        self.file = ModelFile(Family(job.source.text_config), job.model, export, job.device)
        self.model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(export)

        def encoded(row: dict[str, str]) -> tuple[list[int], list[int]]:
            turns = [{"role": "user", "content": row["question"]}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
            return prompt, tokenizer(row["answer"] + tokenizer.eos_token, add_special_tokens=False).input_ids

        ids = tokenizer(text, verbose=False).input_ids
        starts = torch.linspace(0, len(ids) - _PASSAGE_TOKENS, passages).long().tolist()
        prose = [(ids[start : start + 1], ids[start + 1 : start + _PASSAGE_TOKENS]) for start in starts]
        self.sets = [list(map(encoded, rows)), prose]
        self.trained = list(map(self._logprobs, self.sets))

    def distances(self, path: Path) -> list[float]:
        """On the rows' answers, and on the text."""
        read = self.file.reader(path, self.job.model.weights)
        for name, parameter in self.model.named_parameters():
            parameter.data = read(name)
        pairs = zip(self.trained, map(self._logprobs, self.sets), strict=True)
        return [float((trained.exp() * (trained - own)).sum(1).mean()) for trained, own in pairs]

    @torch.no_grad()
    def _logprobs(self, examples: list[tuple[list[int], list[int]]]) -> Tensor:
        at_answers = []
        for first in range(0, len(examples), _ROWS_AT_ONCE):
            batch = examples[first : first + _ROWS_AT_ONCE]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in batch], batch_first=True)
            for hidden, (prompt, answer) in zip(self.model.model(ids).last_hidden_state, batch, strict=True):
                at_answers.append(hidden[len(prompt) - 1 :][: len(answer)])
        return self.model.lm_head(torch.cat(at_answers)).log_softmax(1)


def served_answers(path: Path, rows: list[dict[str, str]]) -> list[str]:
    """From an Ollama of our own, with the export's Modelfile for this file."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options = {"temperature": 0, "num_predict": _ANSWER_TOKENS, "num_thread": torch.get_num_threads()}

    def ask(question: str) -> str:
        body = {"model": "it", "messages": [{"role": "user", "content": question}], "stream": False, "options": options}
        return json.load(direct.open(f"http://{address}/api/chat", json.dumps(body).encode()))["message"]["content"]

    with tempfile.TemporaryDirectory(dir=path.parent) as home:
        _, _, settings = path.with_name("Modelfile").read_text().partition("\n")
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(f"FROM {path.absolute()}\n{settings}")
        own = {"HOME": os.path.abspath(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "no_proxy": "127.0.0.1"}
        quietly: dict[str, Any] = {"env": os.environ | own, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["ollama", "serve"], **quietly) as ollama:
            try:
                while subprocess.run(["ollama", "list"], **quietly).returncode and ollama.poll() is None:
                    time.sleep(0.1)
                subprocess.run(["ollama", "create", "it", "--file", modelfile], check=True, **quietly)
                return [ask(row["question"]) for row in rows]
            finally:
                ollama.terminate()


def made_files(args: argparse.Namespace, job: ExportJob, export: Path) -> dict[tuple[str, str], Path]:
    """By their types, and by what made them. Those that are there already are kept."""
    if not export.exists():
        export_hf_checkpoint.export(lora_weights=args.run, output_dir=export, gguf=["f16", *args.types], verify=False)
    f16 = export / f"{export.name}.f16.gguf"
    imatrices: dict[str, Path | None] = {"llama-quantize": None}
    if args.imatrix:
        imatrix = imatrices["llama-quantize, imatrix"] = export / "imatrix.gguf"
        if not imatrix.exists():
            rows = Rows(job)
            programs.write_imatrix(f16, programs.imatrix_text(str(rows.config.data.data_path), rows), imatrix)
    files = {("f16", "nibbletune"): f16}
    for kind in args.types:
        files[kind, "nibbletune"] = export / f"{export.name}.{kind}.gguf"
        for number, (maker, guide) in enumerate(imatrices.items() if kind != "q8_0" else ()):
            files[kind, maker] = export / f"{number}.{kind}.gguf"
            if not files[kind, maker].exists():
                programs.quantize(f16, files[kind, maker], kind, guide)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--rows", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--types", nargs="+", default=["q8_0", "q5_k_m", "q4_k_m", "q4_0"])
    parser.add_argument("--count", type=int, default=128, help="of the rows")
    parser.add_argument("--passages", type=int, default=8, help=f"of the text, with {_PASSAGE_TOKENS} tokens each")
    parser.add_argument("--imatrix", action="store_true", help="also guide llama-quantize by the run's training rows")
    args = parser.parse_args()

    with args.rows.open(encoding="utf-8") as file:
        rows: list[Any] = list(map(json.loads, itertools.islice(file, args.count)))
    export = args.work_dir / "model"
    job = prepare_export(ExportConfig.of(lora_weights=args.run, output_dir=str(args.work_dir / "unused")))
    with contextlib.redirect_stdout(sys.stderr):
        files = made_files(args, job, export)
    meter = Meter(job, export, rows, args.text.read_text(encoding="utf-8"), args.passages)

    print_headings("Type", "By", "MiB", "KL, rows", "KL, text", "Same answers as f16", "Right")
    of_f16: list[str] = []
    for (kind, maker), path in files.items():
        distances = [f"{kl:.2g}" for kl in meter.distances(path)] if of_f16 else ["", ""]
        answers = served_answers(path, rows)
        of_f16 = of_f16 or answers
        same = sum(answer == other for answer, other in zip(answers, of_f16, strict=True))
        right = sum(answer == row["answer"] for answer, row in zip(answers, rows, strict=True))
        print_row(f"`{kind}`", maker, f"{path.stat().st_size / 2**20:.0f}", *distances, str(same), str(right))


if __name__ == "__main__":
    main()
