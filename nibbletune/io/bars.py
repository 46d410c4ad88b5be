"""A labelled bar on the terminal for each long phase. Phases within a phase stack below it."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn
from rich.text import Text

from nibbletune.io import console

Item = TypeVar("Item")
# Nested phases share one display. rich can stack several, but would not line up their columns.
_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_BAR_WIDTH = 20
SECONDS_BETWEEN_LINES = 10  # Of progress, where there is no terminal.


def are_shown() -> bool:
    return console.is_first_rank() and sys.stderr.isatty()


@contextmanager
def phase(label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield `update(advance=, completed=, detail=)`. With no total, it only shows that work goes on."""
    if not are_shown():
        yield lambda **changes: None
        return
    with _shared_display() as display:
        task = display.add_task(label, total=total, completed=done, detail="")
        try:
            yield partial(display.update, task)
        finally:
            display.remove_task(task)


@contextmanager
def counting(label: str, total: int, done: int = 0, at_once: int = 1) -> Iterator[Callable[[int], None]]:
    """A bar with the time left, or without a terminal a line now and then. Yields `count(so_many_more)`.

    If so many items are worked on `at_once`, fewer finished ones say nothing of the pace.
    """
    started = reported_at = time.monotonic()
    counted = 0

    def count(more: int) -> None:
        nonlocal counted, reported_at
        counted = min(counted + more, total - done)
        now = time.monotonic()
        seconds_left = round((now - started) / max(1, counted) * (total - done - counted))
        left = f"{timedelta(seconds=seconds_left)} left" if counted >= at_once else ""
        update(completed=done + counted, detail=left)
        if not are_shown() and now - reported_at > SECONDS_BETWEEN_LINES:
            console.say(f"{label}: {done + counted:,} of {total:,}" + (f", {left}" if left else ""))
            reported_at = now

    with phase(label, total, done) as update:
        yield count


def over(items: Collection[Item], label: str) -> Iterator[Item]:
    """The items, with a bar that counts them."""
    with phase(label, len(items)) as update:
        for item in items:
            yield item
            update(advance=1)


@contextmanager
def _shared_display() -> Iterator[Progress]:
    """The enclosing phase's display, or else a new one."""
    display = _display.get()
    if display is not None:
        yield display
        return
    display = Progress(
        TextColumn("{task.description}"),
        BarColumn(_BAR_WIDTH),
        _CountColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        redirect_stdout=sys.stdout.isatty(),
        transient=True,
    )
    with display:
        token = _display.set(display)
        try:
            yield display
        finally:
            _display.reset(token)


class _CountColumn(MofNCompleteColumn):
    """Shows "3/10", or nothing for a task that has no total."""

    def render(self, task: Task) -> Text:
        return super().render(task) if task.total else Text()
