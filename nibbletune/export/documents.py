"""The texts that go with an export: its record, its model card, and its summary."""

import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from nibbletune import runs
from nibbletune.cli import program
from nibbletune.data.messages import Conversation
from nibbletune.export import w4a16
from nibbletune.export.decoding import Decoding
from nibbletune.export.job import ExportJob
from nibbletune.export.server_files import FileEntry
from nibbletune.export.verify import Distance
from nibbletune.formats.precision import dtype_name
from nibbletune.io import console, files
from nibbletune.runs import model_cards
from nibbletune.runs.record import ExportRecord, installed_versions
from nibbletune.scoring.scores import name_in
from nibbletune.scoring.tally import tallies_in

_DISTANCES = ("eval_kl", "eval_top1_agreement")
_LOW_SHARE_KEPT = 0.8  # A lossy file that keeps less of the fine-tune than this gets advice.


class Measurements(NamedTuple):
    """What the export's checks found. A figure that was not measured is None."""

    fine_tune_kl: float | None  # Of the trained model from its base.
    distance: Distance | None  # Of the merged model from the trained one.
    files: list[FileEntry]

    def as_json(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"kl": None, "top1_agreement": None}
        if self.distance:
            figures |= self.distance.figures()
        if self.fine_tune_kl is not None:
            figures["kl_of_fine_tune"] = self.fine_tune_kl
        figures["gguf"] = [entry for entry in self.files if entry["type"] != w4a16.KIND]
        figures["compressed_tensors"] = next((entry for entry in self.files if entry["type"] == w4a16.KIND), None)
        if self.distance and figures["compressed_tensors"]:  # Those are the export's weights, and the merge is gone.
            figures |= {key: figures["compressed_tensors"][key] for key in self.distance.figures()}
        first_file = figures["gguf"][0] if figures["gguf"] else {}
        for key in ("kl", "top1_agreement"):
            if key in first_file:
                figures[f"gguf_{key}"] = first_file[key]
        return figures


def write(job: ExportJob, measured: Measurements, folder: Path) -> dict[str, Any]:
    """Write the model card, and last of all export.json, whose content is returned."""
    (folder / model_cards.NAME).write_text(_model_card(job, measured), encoding="utf-8")
    prompts = job.chat.settings
    record = ExportRecord(
        options={"system_prompt": prompts.system_prompt},
        conventions=job.adapter.conventions,
        versions=installed_versions(),
        prompt_type=prompts.prompt_type,
        template_variables=prompts.variables,
        template_date=prompts.day,
        added_tokens=prompts.added_tokens,
        base_model=model_cards.shareable(job.source.name),
        merge_into=job.options.merge_into,
        dtype=dtype_name(job.dtype),
        files=tuple(sorted(path.name for path in folder.iterdir())),
    )
    files.write_json(folder / runs.EXPORT, record.as_json() | measured.as_json())
    return files.read_json(folder / runs.EXPORT)


def show_summary(job: ExportJob, measured: Measurements, serving_commands: dict[str, str]) -> None:
    output_dir = job.destination.output_dir
    rows = {"exported": output_dir} | _verdict(job, measured)
    if job.options.merges:
        rows["try it"] = f"{program.command('generate')} --base_model {shlex.quote(output_dir)}"
        rows["decoding"] = str(Decoding.of(job.source.generation_config, job.adapter.record))
    console.summary(console.table(rows | serving_commands))
    for table in _tables(job, measured.files):
        console.summary(f"\n{console.columns(table)}")
    _advise_on_lossy_files(measured.files)


def _verdict(job: ExportJob, measured: Measurements) -> dict[str, str]:
    """The summary's rows that say what was verified."""
    if not measured.distance:
        return {"verified": "the adapter" if job.options.verify else "no"}
    distance = f"{measured.distance} against the trained model, which is KL {measured.fine_tune_kl:.2g} from its base"
    if job.options.compressed_tensors:
        distance = f"before quantizing, {distance}"
    if job.is_faithful:
        return {"verified": distance}
    return {"verified": "the adapter and its base, before the merge", "distance": distance}


def _tables(job: ExportJob, entries: list[FileEntry]) -> list[list[list[str]]]:
    """Each has a row of headings, and a row for each file."""
    tables = [_files_table(entries)] if entries else []
    if any("eval_kl" in entry for entry in entries):
        tables.append(_held_out_table(entries, job.adapter.record.results if job.adapter.record else {}))
    return tables


def _held_out_table(entries: list[FileEntry], trained: dict[str, Any]) -> list[list[str]]:
    """With the first of the scores, beside what the run has recorded of it."""
    keys = [key for entry in entries for key in entry if key.startswith("eval_") and key not in _DISTANCES]
    names = [key.removeprefix("eval_") for key in keys[:1]]

    def scores(results: dict[str, Any], answered_by: str) -> list[str]:
        return [_score(names[0], results), answered_by] if names else []

    rows = [
        [f"on {entries[0]['measured_on']}", "KL", "top-1", *names, *(["answered by"] if names else [])],
        ["the trained model", "0", "100.0%", *scores(trained, "the run")],
    ]
    for entry in entries:
        distances = f"{entry['eval_kl']:.2g}", f"{entry['eval_top1_agreement']:.1%}"
        rows.append([entry["file"], *distances, *scores(entry, entry.get("answered_by", "-"))])
    return rows


def _score(name: str, results: dict[str, Any]) -> str:
    name = name_in(results, name)
    tally = tallies_in(results).get(name)
    if tally:
        return f"{tally.right:,} of {tally.total:,}"
    value = results.get(f"eval_{name}")
    return "-" if value is None else f"{value:.4g}"


def _files_table(entries: list[FileEntry]) -> list[list[str]]:
    rows = [["file", "size", "KL", "top-1", "fine-tune kept", "in llama.cpp"]]
    for entry in entries:
        figures = ["-"] * 3
        if "kl" in entry:
            figures = [f"{entry['kl']:.2g}", f"{entry['top1_agreement']:.1%}", f"{entry['kept']:.0%}"]
        served = "-"
        if "llama_cpp" in entry:
            served = "same ids, and {same_answers} of {answers} answers".format(**entry["llama_cpp"])
        rows.append([entry["file"], console.size(entry["bytes"]), *figures, served])
    return rows


def _advise_on_lossy_files(entries: list[FileEntry]) -> None:
    """Say which files keep little of the fine-tune. docs/export.md has the measurements behind the advice."""
    lossy = [entry["type"] for entry in entries if entry["type"] != "lora" and entry.get("kept", 1) < _LOW_SHARE_KEPT]
    if lossy:
        console.notice(
            f"in {' and '.join(lossy)}, much of the fine-tune is lost on the built-in texts, so try your own prompts. "
            "More bits help most."
        )


def _model_card(job: ExportJob, measured: Measurements) -> str:
    run = job.adapter.record
    facts = {}
    if job.options.merges:
        facts["merged into"] = f"the {job.options.merge_into} weights, as {dtype_name(job.dtype)}"
    if job.options.compressed_tensors:
        facts["quantized"] = f"as {w4a16.KIND}, which transformers reads with the package compressed-tensors"
    if run:
        facts |= model_cards.run_facts(run)
    facts |= model_cards.figures(measured.as_json())

    base_name = model_cards.shareable(job.source.name)
    metadata = {"library_name": "transformers" if job.options.merges else "gguf"}
    return model_cards.card(job.destination.folder.name, base_name, metadata, facts, _usage(job, measured))


def _usage(job: ExportJob, measured: Measurements) -> str:
    """The part of the model card that follows its facts."""
    run = job.adapter.record
    prompt = job.chat.prompt_text(Conversation([{"role": "user", "content": "YOUR PROMPT"}]))
    fence = _code_fence(prompt)
    usage = f"""`kl` and `top1_agreement` compare this model with the trained one on a few built-in texts.
{_files_section(job, measured.files)}
## How to prompt it

The trained format is `{job.chat.settings.prompt_type}`:

{fence}text
{prompt}
{fence}
"""
    if run and run.never_thinks:
        usage += "\nIt was trained with thinking off. Start llama-server with `--reasoning off`.\n"
    if job.options.merges:
        usage += _picture_example(job) if run and run.picture_rows else _transformers_example(job)
    return usage


def _code_fence(text: str) -> str:
    """Three backticks, or one more than the longest run of them in the text."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(3, longest_run + 1)


def _files_section(job: ExportJob, entries: list[FileEntry]) -> str:
    if not entries:
        return ""
    tables = [
        "\n".join([_markdown_row(headings), "|---" * len(headings) + "|", *map(_markdown_row, rows)])
        for headings, *rows in _tables(job, entries)
    ]
    projector = entries[0].get("mmproj")
    if projector:
        tables.append(f"For pictures, give llama.cpp {model_cards.as_text(projector['file'])} with `--mmproj`.")
    return "\n## Files for servers\n\n" + "\n\n".join(tables) + "\n"


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(model_cards.as_text, cells))} |"


def _transformers_example(job: ExportJob) -> str:
    auto_class = job.source.auto_class()
    remote_code = model_cards.REMOTE_CODE if job.adapter.hub.trust_remote_code else ""
    return f"""
```python
from transformers import {auto_class}, AutoTokenizer

folder = {job.destination.folder.name!r}  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder{remote_code})
model = {auto_class}.from_pretrained(folder{remote_code})
{model_cards.asking_code(job.chat.is_served_as_chat, job.chat.bos)}
```
"""


def _picture_example(job: ExportJob) -> str:
    auto_class = job.source.auto_class()
    return f"""
```python
from PIL import Image, ImageOps
from transformers import {auto_class}, AutoProcessor

folder = {job.destination.folder.name!r}  # Or its name on the hub.
processor = AutoProcessor.from_pretrained(folder)
model = {auto_class}.from_pretrained(folder)

picture = ImageOps.exif_transpose(Image.open("picture.png"))
content = [{{"type": "image", "image": picture}}, {{"type": "text", "text": "YOUR PROMPT"}}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens=256)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""
