"""llama.cpp's own programs: the quantizer, and the one that finds which weights matter on some data."""

import itertools
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

from nibbletune.config.options import DataOptions, HubOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.readers import sources
from nibbletune.data.rows import RowParser
from nibbletune.io import bars, console
from nibbletune.io.errors import BadRow, Failure, UsageError
from nibbletune.runs.record import RunRecord

QUANTIZE, IMATRIX = "llama-quantize", "llama-imatrix"
_CHUNKS, _CHUNK_TOKENS = 32, 512
_ROWS_READ = 10_000


def require(program: str, flag: str) -> None:
    if not shutil.which(program):
        raise UsageError(
            f"{flag} needs {program}, which is not on PATH. It comes with llama.cpp: "
            "`conda install -c conda-forge llama.cpp`, or `brew install llama.cpp`."
        )


def quantize(source: Path, target: Path, kind: str, imatrix: Path | None) -> None:
    guidance = ["--imatrix", imatrix.name] if imatrix else []
    said = _run(QUANTIZE, [*guidance, f"./{source.name}", f"./{target.name}", kind], target.parent)
    if wider := re.search(r"(\d+) of \d+ tensor\(s\) required fallback", said):
        console.notice(f"{wider[1]} tensors have a width that does not suit {kind}, and get a type with more bits.")


def write_imatrix(model: Path, text: str, target: Path) -> None:
    (text_file := target.with_suffix(".txt")).write_text(text, encoding="utf-8")
    paths = "--model", model.name, "--file", text_file.name, "--output", target.name
    sizes = f"--ctx-size {_CHUNK_TOKENS} --chunks {_CHUNKS}".split()
    _run(IMATRIX, [*paths, *sizes, "--parse-special", "--no-escape", "--no-ppl"], target.parent)
    text_file.unlink()


def calibration_text(location: str, run: RunRecord | None, chat: ChatFormat, hub: HubOptions) -> str:
    """Rows of a data set, as they would be trained. The run's own is read as the run read it."""
    options = DataOptions()
    if run and Path(run.config.data.data_path or "/").resolve() == Path(location).resolve():
        options = run.config.data
    parser = RowParser(options.columns, options.encoding)
    source = sources.pick(sources.find_splits(location, hub), location, "train", "validation", "test")
    rows, ids = list(itertools.islice(parser.read(source), _ROWS_READ)), list[int]()
    random.Random(0).shuffle(rows)
    for where, raw in rows:
        try:
            row = chat.framing.settled(parser.parse(raw)[1])
            ids += [
                token for span in (chat.example(row) if row.text is None else chat.document(row)) for token in span.ids
            ]
        except BadRow as fault:
            if not options.skip_bad_rows:
                raise UsageError(f"{where}: {fault}.") from None
        if len(ids) >= _CHUNKS * _CHUNK_TOKENS:
            break
    if len(ids) < 3 * _CHUNK_TOKENS:
        raise UsageError(f"--imatrix needs {3 * _CHUNK_TOKENS:,} tokens, and {location} has {len(ids):,}. Add rows.")
    return chat.tokenizer.decode(ids[: _CHUNKS * _CHUNK_TOKENS], clean_up_tokenization_spaces=False)


def _run(program: str, arguments: list[str], folder: Path) -> str:
    """In the files' folder, since the paths that it is given end up in what it writes."""
    command = [os.path.abspath(str(shutil.which(program))), *arguments]
    with bars.phase(f"Running {program}"):
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        said = "\n".join(done.stdout.strip().splitlines()[-3:])
        raise Failure(
            f"{program} ended with status {done.returncode}, so nothing was exported. Check the free disk and memory, "
            f"and that llama.cpp is recent enough for this model. It said:\n{said}"
        )
    return done.stdout
