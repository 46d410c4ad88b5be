"""The Modelfile: a GGUF file, the trained prompt format, how to decode, and how to find calls and thoughts."""

from pathlib import Path

from nibbletune.base.source import ModelSource
from nibbletune.data.chat import preambles
from nibbletune.data.chat.format import ChatFormat
from nibbletune.export import decoding
from nibbletune.export.job import ExportJob
from nibbletune.export.ollama.samples import TAGGED_ARGUMENTS, Part, Untranslatable
from nibbletune.export.ollama.template import GoTemplate
from nibbletune.io import console
from nibbletune.io.errors import BadRow
from nibbletune.runs.record import RunRecord

NAME = "Modelfile"
# Ollama 0.24 runs the other families in an engine of its own, which reads no such file. Given one, it turns to an old
# llama.cpp even for text, and that cannot load Qwen 3.5.
_SEEING_WITH_A_PROJECTOR_FILE = ("idefics3", "smolvlm")
_QWEN_CODERS_LIST = "<function>\\n<name>"  # It spells each schema out in tags, which Ollama has code of its own for.


def write(path: Path, job: ExportJob, model: str, adapter: str | None = None, projector: str | None = None) -> None:
    """`model`, `adapter` and `projector` are paths of GGUF files."""
    files = f"FROM {model}\n"
    if adapter:
        files += f"ADAPTER {adapter}\n"
    if projector and job.source.config.model_type in _SEEING_WITH_A_PROJECTOR_FILE:
        files += f"FROM {projector}\n"
        if job.adapter.record and job.adapter.record.picture_rows:
            console.notice("Ollama prompts a picture as it does text, and not quite as trained. Prefer llama-server.")
    elif projector:
        console.notice(
            "the Modelfile has no projector file, so Ollama serves text alone. For pictures, use llama-server."
        )
    path.write_text(files + settings(job.chat, job.adapter.record, job.source), encoding="utf-8")


def settings(chat: ChatFormat, run: RunRecord | None, source: ModelSource) -> str:
    """All of a Modelfile but its files. `run` is None for another tool's adapter."""
    lines = _prompting(chat, _has_tools(chat), _thinks(chat, run))
    lines += _decoding(run, source)
    stops = [*chat.tokenizer.convert_ids_to_tokens(chat.stop_ids()), *chat.stop_strings()]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    return "\n".join(lines) + "\n"


def _has_tools(chat: ChatFormat) -> bool:
    """Whether the exported template lists tools: in a way of its own, or in the one that training added."""
    has_own_layout = not chat.renderer(has_tools=True).template.tools_notice
    return has_own_layout or preambles.TOOL_LIST_AS_TEXT in str(chat.tokenizer.chat_template)


def _thinks(chat: ChatFormat, run: RunRecord | None) -> bool:
    if run and run.never_thinks:
        return False
    template = chat.renderer(has_tools=True).template
    return bool(template.has_marks or template.writes_reasoning or (run and run.reasoning_rows))


def _decoding(run: RunRecord | None, source: ModelSource) -> list[str]:
    """A line for every setting that Ollama would fill in with a value of its own."""
    chosen = decoding.Decoding.of(source.generation_config, run)
    parameters = {
        "temperature": chosen.temperature,
        "top_k": chosen.top_k,
        "top_p": chosen.top_p,
        "min_p": chosen.min_p,
        "repeat_penalty": chosen.repetition_penalty,
        "num_ctx": decoding.context_length(run, source.context_length),
    }
    return [f"PARAMETER {name} {value:.10g}" for name, value in parameters.items()]


def _prompting(chat: ChatFormat, has_tools: bool, thinks: bool) -> list[str]:
    """The lines for the prompt format. A template that does not translate with tools is tried without them."""
    try:
        template = GoTemplate(chat, has_tools, thinks)
        lines = [f'TEMPLATE """{template}"""']
    except (Untranslatable, BadRow) as fault:
        if has_tools and _QWEN_CODERS_LIST in chat.renderer().template.source:
            return _qwen_coder_prompting(chat.settings.system_prompt)
        lacking = "tools" if has_tools else "template"
        console.notice(f"the Modelfile has no {lacking}, since the chat template does not translate: {fault}.")
        return _prompting(chat, has_tools=False, thinks=thinks) if has_tools else []
    if not template.is_exact:
        console.notice("this chat template moves text between turns, so Ollama's prompt may differ after the first.")
    if template.spellings.get(Part.ARGUMENTS) == TAGGED_ARGUMENTS:  # Ollama's usual parser reads only JSON.
        lines.append("PARSER qwen3.5" if thinks else "PARSER qwen3-coder")
    return lines


def _qwen_coder_prompting(system_prompt: str | None) -> list[str]:
    lines = ["RENDERER qwen3-coder", "PARSER qwen3-coder"]
    if system_prompt:
        quotable = system_prompt.replace('"""', "'''")  # A Modelfile has no escapes.
        lines.append(f'SYSTEM """{quotable}"""')
    return lines
