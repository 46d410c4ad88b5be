"""llama.cpp's own programs: the quantizer, and the one that finds which weights matter on some data."""

import itertools
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

from nibbletune.config.options import DataOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import RowKind
from nibbletune.data.messages import Conversation
from nibbletune.data.readers import sources
from nibbletune.data.rows import RowParser
from nibbletune.export.job import ExportJob
from nibbletune.io import bars, console
from nibbletune.io.errors import BadRow, Failure, UsageError
from nibbletune.objectives.registry import objective_class
from nibbletune.runs.record import RunRecord

QUANTIZE = "llama-quantize"
IMATRIX = "llama-imatrix"

_CHUNK_TOKENS = 512  # llama-imatrix reads its text in chunks of this length.
_CHUNKS = 32
_MOST_TOKENS = _CHUNKS * _CHUNK_TOKENS
_FEWEST_TOKENS = 3 * _CHUNK_TOKENS
_ROWS_READ = 10_000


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


def calibration_text(location: str, job: ExportJob) -> str:
    """The text for llama-imatrix: some rows of a data set, as they would be trained."""
    chat = job.chat
    options = _data_options(location, job.adapter.record)
    parser = RowParser(options.columns, options.encoding, _row_kind(job.adapter.record))
    source = sources.pick(sources.find_splits(location, job.adapter.hub), location, "train", "validation", "test")
    rows = list(itertools.islice(parser.read(source), _ROWS_READ))
    random.Random(0).shuffle(rows)

    ids: list[int] = []
    for where, raw in rows:
        try:
            _, parsed = parser.parse(raw)
            ids += _tokens_of(chat.framing.settled(parsed), chat)
        except BadRow as fault:
            if not options.skip_bad_rows:
                raise UsageError(f"{where}: {fault}.") from None
        if len(ids) >= _MOST_TOKENS:
            break
    if len(ids) < _FEWEST_TOKENS:
        raise UsageError(f"--imatrix needs {_FEWEST_TOKENS:,} tokens, and {location} has {len(ids):,}. Add rows.")
    return chat.tokenizer.decode(ids[:_MOST_TOKENS], clean_up_tokenization_spaces=False)


def _row_kind(run: RunRecord | None) -> RowKind:
    """The rows of a run that sampled need no answers."""
    kind = objective_class(run.config.objective.objective).row_kind_for(run.config) if run else RowKind.ANSWER
    return kind if kind.is_prompt else RowKind.ANSWER


def _tokens_of(row: Conversation, chat: ChatFormat) -> list[int]:
    if row.text is None and row.messages[-1]["role"] == "user":
        return chat.prompt(row)
    spans = chat.example(row) if row.text is None else chat.document(row)
    return [token for span in spans for token in span.ids]


def _data_options(location: str, run: RunRecord | None) -> DataOptions:
    """How to read the data. The run's own data is read as the run read it."""
    if run and Path(run.config.data.data_path or "/").resolve() == Path(location).resolve():
        return run.config.data
    return DataOptions()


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
