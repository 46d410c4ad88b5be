"""Prompts as tokens. All of a file's are checked before any weight is read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions, InputOptions
from nibbletune.data import pictures
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.json_text import decoded
from nibbletune.data.messages import Conversation, Message
from nibbletune.data.origin import Origin, RowContent
from nibbletune.data.prompts import apart_from_answer, kind_rewarded_by
from nibbletune.data.readers import sources
from nibbletune.data.readers.text import text_or_file
from nibbletune.data.rows import RowParser
from nibbletune.data.tool_use import tool_schemas
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.pictures import marks
from nibbletune.runs.record import RunRecord
from nibbletune.sampling.text import Detokenizer, stop_ids

_UNLIMITED = 2**31


class Prompt(NamedTuple):
    """What the model is asked, and what is shown beside its answer."""

    ids: list[int]
    question: str  # The text of the last turn.
    reference: str | None = None  # The answer that the row came with.
    origin: Origin | None = None  # For a row of --prompts_file.
    is_call: bool = False  # Whether the reference calls a tool.
    pictures: Sequence[str] = ()  # Their paths.


def read_tools(location: str | None) -> list[Any] | None:
    """The schemas of --tools, which names a file or, from Python, is the JSON itself.

    It may hold one schema, a list of them, or a request that has `tools`.
    """
    if not location:
        return None
    try:
        is_json = location.lstrip().startswith(("[", "{"))
        content = decoded(location if is_json else text_or_file(f"@{location}"), "it")
        if isinstance(content, dict):
            content = content.get("tools", content)
        tools = tool_schemas(content)
        if not tools or not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
            raise BadRow("each tool needs a name")
    except BadRow as fault:
        raise UsageError(f"cannot use --tools: {fault}. Give a JSON list of functions' schemas.") from None
    return tools


def _parser_for(source: sources.Source, options: InputOptions, run: RunRecord | None) -> RowParser:
    """Without --columns, a file that has the columns which the run named is read as the run's data was."""
    # Columns that only the run's rewards saw stay out of the prompt here too.
    reward_funcs = run.config.objective.reward_funcs if run else ()
    kind = kind_rewarded_by(reward_funcs) if reward_funcs else None
    if run and run.config.data.columns and not options.columns:
        as_in_the_run = RowParser(run.config.data.columns, options.encoding, kind)
        if as_in_the_run.fits(source):
            return as_in_the_run
    return RowParser(options.columns, options.encoding, kind)


class Prompter:
    """Turns conversations into prompts in the model's format. `tools` go to those that have none of their own."""

    def __init__(self, chat: ChatFormat, source: ModelSource, tools: list[Any] | None) -> None:
        self.chat = chat
        self.context_length = source.context_length or _UNLIMITED
        self.tools = tools
        self.detokenizer = Detokenizer(chat, stop_ids(chat, source))
        self._finder = pictures.PictureFinder(chat.gallery)
        if tools:
            notice = chat.renderer(has_tools=True).template.tools_notice
            if notice:
                console.notice(notice)

    def read(self, options: InputOptions, hub: HubOptions, run: RunRecord | None) -> list[Prompt]:
        """The prompts of --prompts_file or of --prompt. With neither, as in a chat, there are none."""
        if options.prompts_file:
            return self._read_file(options, hub, run)
        if options.prompt:
            return [self.prompt(Conversation([self.question(options.prompt, options.image)]))]
        self.question("", options.image)  # A chat's are found now, before any weight is read.
        return []

    def question(self, text: str, references: Sequence[str]) -> Message:
        """A user's turn with these pictures, at its <image> tags or else before it."""
        if references and not self.chat.gallery:
            raise UsageError("this model cannot see, so it takes no picture. Choose one with a vision tower.")
        try:
            row = pictures.placed(Conversation([{"role": "user", "content": text}]), references)
            return self._finder.resolved(row, Path()).messages[0]
        except BadRow as fault:
            raise UsageError(f"this prompt cannot be used: {fault}.") from None

    def prompt(self, row: Conversation, where: str = "this prompt cannot be used") -> Prompt:
        """The prompt that asks for the row's next answer. `where` begins the message of an error."""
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
        last_turn = row.messages[-1]
        question = "\n\n".join(last_turn[key] for key in ("content", "input") if key in last_turn)
        return Prompt(ids, marks.as_tags(question), pictures=self.chat.paths_of_pictures(row))

    def _read_file(self, options: InputOptions, hub: HubOptions, run: RunRecord | None) -> list[Prompt]:
        location = str(options.prompts_file)
        splits = sources.find_splits(location, hub)
        source = sources.pick_noting_others(splits, location, "test", "validation", "train")
        if options.output_file and any(split.holds(options.output_file) for split in splits.values()):
            raise UsageError("--output_file would overwrite --prompts_file. Choose another.")
        parser = _parser_for(source, options, run)
        prompts = []
        for number, (where, raw) in enumerate(parser.read(source)):
            try:
                schema, row = parser.parse(raw)
                if self.chat.gallery and isinstance(raw, dict):
                    pictures.ask_about_unused(raw, schema, row.has_pictures)
                row = self._finder.resolved(row, source.folder_of(where))
            except BadRow as fault:
                raise UsageError(f"{where}: {fault}.") from None
            row, answer = apart_from_answer(row, self.chat.framing)
            prompt = self._prompt_with_reference(row, answer, options.chat_template_kwargs or "", where)
            content = RowContent.of(row, row.messages, raw)
            prompts.append(prompt._replace(origin=Origin(number, where, prompt.question, content, prompt.pictures)))
        if not prompts:
            raise UsageError(f"{location} has no rows. Check --prompts_file.")
        console.say(f"{source.name}: {console.counted(len(prompts), 'row')}, {schema.description}")
        return prompts

    def _prompt_with_reference(
        self, row: Conversation, answer: Message | None, template_kwargs: str, where: str
    ) -> Prompt:
        """`row` has the turns before the `answer` that it came with."""
        if not answer:
            return self.prompt(row, where)
        self._think_like(answer, row, template_kwargs)
        reference = self._reference(answer, row, where)
        return self.prompt(row, where)._replace(reference=reference, is_call="tool_calls" in answer)

    def _think_like(self, answer: Message, row: Conversation, template_kwargs: str) -> None:
        """Turn thinking on if the answer has reasoning, as in training, unless --chat_template_kwargs sets that."""
        thinking_on = self.chat.renderer_of(row).template.switch(True)
        is_set_by_flag = any(name in template_kwargs for name in thinking_on)
        if "reasoning_content" in reasoning.apart(answer) and not is_set_by_flag:
            row.variables = thinking_on | row.variables

    def _reference(self, answer: Message, row: Conversation, where: str) -> str | None:
        """The answer to `row` as text, or None if the row marks it as a bad one."""
        if row.is_bad_answer:
            return None
        if row.is_verbatim:
            return answer["content"]
        if "tool_calls" not in answer:
            return reasoning.inline(answer)["content"]
        try:
            answered = replace(row, messages=[*row.messages, answer], tools=row.tools or self.tools)
            return self.detokenizer.last_answer(answered)
        except BadRow as fault:
            raise UsageError(f"{where}: {fault}.") from None
