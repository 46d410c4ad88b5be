"""llama.cpp's own programs: the quantizer, and the one that finds which weights matter on some data."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from nibbletune.export.rows import Rows
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure, UsageError

QUANTIZE = "llama-quantize"
IMATRIX = "llama-imatrix"

_CHUNK_TOKENS = 512  # llama-imatrix reads its text in chunks of this length.
_CHUNKS = 32
_MOST_TOKENS = _CHUNKS * _CHUNK_TOKENS
_FEWEST_TOKENS = 3 * _CHUNK_TOKENS


def require(program: str, flag: str) -> None:
    if not shutil.which(program):
        raise UsageError(
            f"{flag} needs {program}, which is not on PATH. It comes with llama.cpp: "
            "`conda install -c conda-forge llama.cpp`, or `brew install llama.cpp`."
        )


def quantize(source: Path, target: Path, kind: str, imatrix: Path | None) -> None:
    guidance = ["--imatrix", imatrix.name] if imatrix else []
    output = _run(QUANTIZE, [*guidance, f"./{source.name}", f"./{target.name}", kind], target.parent)
    fallback = re.search(r"(\d+) of \d+ tensor\(s\) required fallback", output)
    if fallback:
        console.notice(f"{fallback[1]} tensors have a width that does not suit {kind}, and get a type with more bits.")


def write_imatrix(model: Path, text: str, target: Path) -> None:
    """Write the importance matrix, which tells the quantizer how much each weight matters on this text."""
    text_file = target.with_suffix(".txt")
    text_file.write_text(text, encoding="utf-8")
    paths = ["--model", model.name, "--file", text_file.name, "--output", target.name]
    sizes = ["--ctx-size", str(_CHUNK_TOKENS), "--chunks", str(_CHUNKS)]
    _run(IMATRIX, [*paths, *sizes, "--parse-special", "--no-escape", "--no-ppl"], target.parent)
    text_file.unlink()


def imatrix_text(location: str, rows: Rows) -> str:
    """The text for llama-imatrix: some rows of a data set, as they would be trained."""
    groups = rows.sample(rows.named(location), _MOST_TOKENS)
    ids = np.concatenate([group.sequences[0].ids for group in groups])
    if len(ids) < _FEWEST_TOKENS:
        raise UsageError(f"--imatrix needs {_FEWEST_TOKENS:,} tokens, and {location} has {len(ids):,}. Add rows.")
    return rows.job.chat.tokenizer.decode(ids[:_MOST_TOKENS], clean_up_tokenization_spaces=False)


def _run(program: str, arguments: list[str], folder: Path) -> str:
    """Returns the program's output. It runs in the files' folder, since the paths that it gets end up in its files."""
    command = [os.path.abspath(str(shutil.which(program))), *arguments]
    with bars.phase(f"Running {program}"):
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        last_lines = "\n".join(done.stdout.strip().splitlines()[-3:])
        raise Failure(
            f"{program} ended with status {done.returncode}, so nothing was exported. Check the free disk and memory, "
            f"and that llama.cpp is recent enough for this model. It said:\n{last_lines}"
        )
    return done.stdout
