"""A labelled bar on the terminal for each long phase. Phases within a phase stack below it."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn
from rich.text import Text

from nibbletune.io import console

Item = TypeVar("Item")
_shown: ContextVar[Progress | None] = ContextVar("shown", default=None)


def are_shown() -> bool:
    return console.is_first_rank() and sys.stderr.isatty()


@contextmanager
def phase(label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(advance=, completed=, detail=)`. With no total, the bar only shows that work goes on."""
    if not are_shown():
        yield lambda **changes: None
        return
    with ExitStack() as stack:
        if not (bars := _shown.get()):
            columns = (
                TextColumn("{task.description}"),
                BarColumn(20),
                _Count(),
                TextColumn("{task.fields[detail]}", markup=False),
            )
            bars = Progress(
                *columns,
                console=Console(stderr=True, soft_wrap=True),
                redirect_stdout=sys.stdout.isatty(),
                transient=True,
            )
            stack.enter_context(bars)
            stack.callback(_shown.reset, _shown.set(bars))
        task = bars.add_task(label, total=total, completed=done, detail="")
        stack.callback(bars.remove_task, task)
        yield partial(bars.update, task)


def over(items: Collection[Item], label: str) -> Iterator[Item]:
    with phase(label, len(items)) as update:
        for item in items:
            yield item
            update(advance=1)


class _Count(MofNCompleteColumn):
    def render(self, task: Task) -> Text:
        return super().render(task) if task.total else Text()
