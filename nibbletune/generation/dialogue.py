"""How answers go out: a stream, a chat, a table, or one line after another."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nibbletune.data.messages import Conversation, Message
from nibbletune.generation.assistant import Assistant, Result
from nibbletune.generation.output import Write
from nibbletune.generation.prompts import Prompt, Prompter
from nibbletune.io import bars, console
from nibbletune.io.errors import UsageError

_PIPED_TABLE_WIDTH = 120


def answer_all(
    assistant: Assistant, prompts: Sequence[Prompt], write: Write, done: Sequence[Result] = ()
) -> list[Result]:
    """Write a result for each prompt after those that are `done`, and show how far that has got. Returns all."""
    results = list(done)
    if done:
        console.say(f"Going on after the {console.counted(len(done), 'answer')} that are there.")
    with bars.counting("Answering", len(prompts), len(done)) as count:

        def take(result: Result) -> None:
            write(result)
            results.append(result)
            count(1)

        assistant.answer_all(prompts, take, first=len(done))
    assistant.report_speed()
    return results


def side_by_side(results: Iterable[Result], with_prompts: bool = False) -> None:
    columns = {"prompt": "prompt"} if with_prompts else {}
    columns |= {"base": "base_answer", "tuned": "answer"}
    table = Table(*columns, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio = 1
        column.overflow = "fold"
    for result in results:
        table.add_row(*(Text(console.printable(result[key])) for key in columns.values()))
    Console(width=None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH).print(table)


def reply(assistant: Assistant, prompt: Prompt) -> Result:
    """Stream the answer to stdout, or with --compare show it beside the base's."""

    def show(text: str) -> None:
        print(console.printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    if assistant.compares:
        result = assistant.answer(prompt)
        side_by_side([result])
    else:
        result = assistant.answer(prompt, show)
        print()
    assistant.report_speed()
    return result


def chat(assistant: Assistant, prompter: Prompter, first_pictures: Sequence[str]) -> None:
    """Answer what the user types, until they end the chat."""
    tool_help = " /result TEXT answers a call." if prompter.tools else ""
    picture_help = " /image PATH adds a picture to the next message." if prompter.chat.gallery else ""
    console.say(
        f"Type a message; Alt-Enter begins a new line.{tool_help}{picture_help} /reset forgets the conversation, and "
        "Ctrl-D ends it."
    )
    conversation = Conversation()
    pictures = list(first_pictures)  # For the next message.
    for text in _typed_messages():
        stripped = text.strip()
        command, _, argument = stripped.partition(" ")
        if stripped == "/quit":
            return
        if stripped == "/reset":
            conversation.messages.clear()
            pictures.clear()
        elif command == "/image":
            pictures += _if_usable(prompter, argument.strip().strip("'\""))  # A terminal quotes a file that is dropped.
        elif command == "/result" and not conversation.messages:
            console.error("there is no call to answer yet.")
        elif command == "/result":
            _take_turn(assistant, prompter, conversation, {"role": "tool", "content": argument})
        elif stripped:
            _ask(assistant, prompter, conversation, text, pictures)


def _if_usable(prompter: Prompter, picture: str) -> list[str]:
    try:
        prompter.question("", [picture])
    except UsageError as error:
        console.error(str(error))
        return []
    return [picture]


def _ask(assistant: Assistant, prompter: Prompter, conversation: Conversation, text: str, pictures: list[str]) -> None:
    """The pictures wait until a message that has them is answered."""
    turns_before = len(conversation.messages)
    try:
        _take_turn(assistant, prompter, conversation, prompter.question(text, pictures))
    except UsageError as error:
        console.error(str(error))
    if len(conversation.messages) > turns_before:
        pictures.clear()


def _take_turn(assistant: Assistant, prompter: Prompter, conversation: Conversation, turn: Message) -> None:
    """Answer the turn, and add both to the conversation. A turn that gets no whole answer is forgotten."""
    try:
        prompt = prompter.prompt(replace(conversation, messages=[*conversation.messages, turn]))
        answer = reply(assistant, prompt)["answer"]
    except UsageError as error:
        console.error(f"{error} /reset starts afresh.")
    except KeyboardInterrupt:
        console.say("\nStopped. That message is forgotten, and the up arrow brings it back.")
    else:
        conversation.messages += [turn, {"role": "assistant", "content": answer, "is_generated": True}]


def _typed_messages() -> Iterator[str]:
    """What the user types, with line editing and a history in memory. A paste of several lines is one message."""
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
