"""How answers go out: a stream, a chat, a table, or JSON Lines."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nibbletune.data.messages import Conversation, Message
from nibbletune.generation.assistant import Assistant
from nibbletune.generation.prompts import Prompt, Prompter
from nibbletune.io import bars, console, files
from nibbletune.io.errors import UsageError


def answer_all(assistant: Assistant, prompts: Sequence[Prompt], size: int) -> Iterator[dict[str, Any]]:
    with bars.phase("Answering", len(prompts)) as update:
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            yield from map(_result, batch, assistant.answer(batch))
            update(advance=len(batch))


def _result(prompt: Prompt, answer: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": prompt.question} | answer | ({} if prompt.reference is None else {"reference": prompt.reference})


def write_lines(results: Iterable[dict[str, Any]], output_file: str | None) -> list[dict[str, Any]]:
    """Each line is written as it is ready, so an interrupted job keeps what it had. Returns them."""
    written = []
    with _opened(Path(output_file).expanduser()) if output_file else contextlib.nullcontext() as file:
        for result in results:
            print(json.dumps(result, ensure_ascii=not output_file), file=file, flush=True)
            written.append(result)
    return written


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """What the file holds stays until all the new answers are there."""
    is_taken = not files.is_stream(path) and path.exists() and path.stat().st_size > 0
    growing = Path(f"{path.resolve()}{files.PARTIAL}") if is_taken else path
    if is_taken:
        console.notice(f"the answers go to {growing}, which replaces {path} at the end.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.reporting_full_disk(path), growing.open("w", encoding="utf-8") as file:
        yield file
    if is_taken:
        growing.replace(path.resolve())


def side_by_side(results: Iterable[dict[str, Any]], with_prompts: bool = False) -> None:
    columns = {"prompt": "prompt"} if with_prompts else {}
    columns |= {"base": "base_answer", "tuned": "answer"}
    table = Table(*columns, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio, column.overflow = 1, "fold"
    for result in results:
        table.add_row(*(Text(console.printable(result[key])) for key in columns.values()))
    Console(width=None if sys.stdout.isatty() else 120).print(table)


def reply(assistant: Assistant, prompt: Prompt) -> dict[str, Any]:
    """Stream one answer to stdout, or show two."""

    def show(text: str) -> None:
        print(console.printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    (result,) = assistant.answer([prompt], None if assistant.compares else show)
    if assistant.compares:
        side_by_side([result])
    else:
        print()
    assistant.report_speed()
    return _result(prompt, result)


def chat(assistant: Assistant, prompter: Prompter) -> None:
    results = " /result TEXT answers a call." * bool(prompter.tools)
    console.say(
        f"Type a message; Alt-Enter begins a new line.{results} /reset forgets the conversation, and Ctrl-D ends it."
    )
    row = Conversation()
    for text in _typed():
        command, _, rest = text.strip().partition(" ")
        if text.strip() == "/quit":
            return
        if text.strip() == "/reset":
            row.messages.clear()
        elif command == "/result" and not row.messages:
            console.error("there is no call to answer yet.")
        elif text.strip():
            _take_turn(
                assistant,
                prompter,
                row,
                {"role": "tool", "content": rest} if command == "/result" else {"role": "user", "content": text},
            )


def _take_turn(assistant: Assistant, prompter: Prompter, row: Conversation, turn: Message) -> None:
    """A turn that gets no whole answer is forgotten."""
    try:
        answer = reply(assistant, prompter.prompt(replace(row, messages=[*row.messages, turn])))["answer"]
    except UsageError as error:
        console.error(f"{error} /reset starts afresh.")
    except KeyboardInterrupt:
        console.say("\nStopped. That message is forgotten, and the up arrow brings it back.")
    else:
        row.messages += [turn, {"role": "assistant", "content": answer, "is_generated": True}]


def _typed() -> Iterator[str]:
    """With line editing, and a history that stays in memory. A paste of several lines is one message."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
