"""A conversation at the terminal, with its commands."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from nibbletune.data.messages import Conversation, Message
from nibbletune.generation.assistant import Assistant
from nibbletune.generation.dialogue import reply
from nibbletune.generation.prompts import Prompter
from nibbletune.io import console
from nibbletune.io.errors import UsageError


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
