"""Prompts as tokens. All of a file's are checked before any weight is read."""

from dataclasses import replace
from typing import Any, NamedTuple

from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions, InputOptions
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import Conversation
from nibbletune.data.readers import sources
from nibbletune.data.readers.text import text_or_file
from nibbletune.data.rows import RowParser
from nibbletune.data.tool_use import tool_schemas
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.sampling.text import Detokenizer, stop_ids


class Prompt(NamedTuple):
    ids: list[int]
    question: str
    reference: str | None = None


def read_tools(location: str | None) -> list[Any] | None:
    """A file, or from Python the JSON itself: one schema, a list of them, or a request that has `tools`."""
    if not location:
        return None
    try:
        content = decoded(location if location.lstrip().startswith(("[", "{")) else text_or_file(f"@{location}"), "it")
        tools = tool_schemas(content.get("tools", content) if isinstance(content, dict) else content)
        if not tools or not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
            raise BadRow("each tool needs a name")
    except BadRow as fault:
        raise UsageError(f"cannot use --tools: {fault}. Give a JSON list of functions' schemas.") from None
    return tools


class Prompter:
    def __init__(self, chat: ChatFormat, source: ModelSource, tools: list[Any] | None) -> None:
        self.chat, self.context_length, self.tools = chat, source.context_length or 2**31, tools
        self.detokenizer = Detokenizer(chat, stop_ids(chat, source))
        if tools and (notice := chat.renderer(has_tools=True).template.tools_notice):
            console.notice(notice)

    def prompt(self, row: Conversation, where: str = "this prompt cannot be used") -> Prompt:
        row = replace(row, tools=row.tools or self.tools)
        notes: set[str] = set()
        try:
            ids = self.chat.prompt(row, self.context_length, notes)
        except BadRow as fault:
            raise UsageError(f"{where}: {fault}.") from None
        if "quotes_tokens" in notes:
            console.notice("a prompt quotes control tokens, which stay text. --prompt_type raw takes it as written.")
        if len(ids) >= self.context_length:
            raise UsageError(f"{where}: it fills the model's context of {self.context_length:,} tokens. Shorten it.")
        return Prompt(
            ids, "\n\n".join(row.messages[-1][key] for key in ("content", "input") if key in row.messages[-1])
        )

    def read(self, options: InputOptions, hub: HubOptions) -> list[Prompt]:
        """Each row of --prompts_file up to its last answer, and that answer as the reference."""
        location, parser = str(options.prompts_file), RowParser(options.columns, options.encoding, answered=False)
        splits, prompts = sources.find_splits(location, hub), []
        source = sources.pick_noting_others(splits, location, "test", "validation", "train")
        if options.output_file and any(split.holds(options.output_file) for split in splits.values()):
            raise UsageError("--output_file would overwrite --prompts_file. Choose another.")
        for where, raw in parser.read(source):
            try:
                schema, row = parser.parse(raw)
            except BadRow as fault:
                raise UsageError(f"{where}: {fault}.") from None
            if row.text is not None:
                row.messages, row.text = [{"role": "user", "content": row.text}], None
            row = self.chat.framing.settled(row)
            reference = self._take_answer(row, options.chat_template_kwargs or "", where)
            prompts.append(self.prompt(row, where)._replace(reference=reference))
        if not prompts:
            raise UsageError(f"{location} has no rows. Check --prompts_file.")
        console.say(f"{source.name}: {console.counted(len(prompts), 'row')}, {schema}")
        return prompts

    def _take_answer(self, row: Conversation, asked_variables: str, where: str) -> str | None:
        """One with reasoning turns thinking on, as in training, unless the flag sets that."""
        if len(row.messages) < 2 or row.messages[-1]["role"] != "assistant":
            return None
        answer, switch = row.messages.pop(), self.chat.renderer_of(row).template.switch(True)
        if "reasoning_content" in reasoning.apart(answer) and not any(name in asked_variables for name in switch):
            row.variables = switch | row.variables
        if row.is_bad_answer:
            return None
        if row.is_verbatim:
            return self.chat.framing.without_stop(answer)["content"]
        if "tool_calls" not in answer:
            return reasoning.inline(answer)["content"]
        try:
            whole = replace(row, messages=[*row.messages, answer], tools=row.tools or self.tools)
            return self.detokenizer.last_answer(whole)
        except BadRow as fault:
            raise UsageError(f"{where}: {fault}.") from None
