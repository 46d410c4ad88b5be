"""How answers go out: a stream, a table, or one line after another."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nibbletune.generation.assistant import Assistant, Result
from nibbletune.generation.output import Write
from nibbletune.generation.prompts import Prompt
from nibbletune.io import bars, console

_PIPED_TABLE_WIDTH = 120


def answer_all(
    assistant: Assistant, prompts: Sequence[Prompt], write: Write, done: Sequence[Result] = ()
) -> list[Result]:
    """Write a result for each prompt after those that are `done`, and show how far that has got. Returns all."""
    results = list(done)
    if done:
        console.say(f"Going on after the {console.counted(len(done), 'answer')} that are there.")
    with bars.counting("Answering", len(prompts), len(done), at_once=assistant.capacity.rows) as count:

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
