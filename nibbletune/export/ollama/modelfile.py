"""The Modelfile: a GGUF file, the trained prompt format, how to decode, and how to find calls and thoughts."""

from nibbletune.base.source import ModelSource
from nibbletune.data.chat import preambles
from nibbletune.data.chat.format import ChatFormat
from nibbletune.export import decoding
from nibbletune.export.ollama.samples import TAGGED_ARGUMENTS, Part, Untranslatable
from nibbletune.export.ollama.template import GoTemplate
from nibbletune.io import console
from nibbletune.io.errors import BadRow
from nibbletune.runs.record import RunRecord

_QWEN_CODERS_LIST = "<function>\\n<name>"  # It spells each schema out in tags, which Ollama has code of its own for.


def text(gguf_name: str, chat: ChatFormat, run: RunRecord | None, source: ModelSource) -> str:
    """`run` is None for another tool's adapter."""
    trained = chat.renderer(has_tools=True).template
    thinks = bool(trained.has_marks or trained.writes_reasoning or (run and run.reasoning_rows))
    if run and run.never_thinks:
        thinks = False
    has_tools = not trained.tools_notice or preambles.TOOL_LIST_AS_TEXT in str(chat.tokenizer.chat_template)
    lines = [f"FROM ./{gguf_name}", *_prompting(chat, has_tools, thinks), *_decoding(run, source)]
    stops = [*chat.tokenizer.convert_ids_to_tokens(chat.stop_ids()), *chat.stop_strings()]
    return "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in stops)]) + "\n"


def _decoding(run: RunRecord | None, source: ModelSource) -> list[str]:
    """Every setting that Ollama would fill in with a value of its own."""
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
    try:
        template = GoTemplate(chat, has_tools, thinks)
        lines = [f'TEMPLATE """{template}"""']
    except (Untranslatable, BadRow) as fault:
        if has_tools and _QWEN_CODERS_LIST in chat.renderer().template.source:
            system = (chat.settings.system_prompt or "").replace('"""', "'''")  # A Modelfile has no escapes.
            return ["RENDERER qwen3-coder", "PARSER qwen3-coder", *[f'SYSTEM """{system}"""'] * bool(system)]
        lacking = "tools" if has_tools else "template"
        console.notice(f"the Modelfile has no {lacking}, since the chat template does not translate: {fault}.")
        return _prompting(chat, False, thinks) if has_tools else []
    if not template.is_exact:
        console.notice("this chat template moves text between turns, so Ollama's prompt may differ after the first.")
    if template.spellings.get(Part.ARGUMENTS) == TAGGED_ARGUMENTS:  # Ollama's usual parser reads only JSON.
        lines.append(f"PARSER {'qwen3.5' if thinks else 'qwen3-coder'}")
    return lines
