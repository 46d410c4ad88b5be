"""A user's function as a metric. It is called as TRL calls a reward function."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

from nibbletune.cli import functions
from nibbletune.io import console
from nibbletune.io.errors import UsageError, brief
from nibbletune.scoring.scores import Answer, Metric, Score


class MetricFault(UsageError):
    """A user's function has raised, or returned something else than a number for each answer."""


class UserMetric(Metric):
    """Calls the function once for all answers, by keyword, with a list for each argument that it takes."""

    is_free_form = True

    def __init__(self, location: str, flag: str) -> None:
        """`location` is FILE.py:NAME or a dotted path, as `flag` gave it."""
        self.name = functions.name_of(location)
        self._label = f"{flag} {location}"
        self._function: Callable[..., Any] = functions.load(location, flag)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    @property
    def columns(self) -> set[str]:
        """Those that it asks for by name."""
        return self._named.keys() - {"prompts", "completions", "completion_ids"}

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        returned = self._call(self._accepted(_arguments(answers)))
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            what = console.counted(len(values), "value") if isinstance(values, list | tuple) else repr(values)[:60]
            raise MetricFault(
                f"{self._label} returned {what} for {console.counted(len(answers), 'completion')}. "
                "Return a list with a number for each."
            )
        return Score.of(self.name, answers, [self._checked(*pair) for pair in zip(values, answers, strict=True)])

    def _accepted(self, arguments: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for name, parameter in self._named.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise MetricFault(
                    f"{self._label} takes `{name}`, which is no column of the data. "
                    f"It can take: {', '.join(arguments)}."
                )
        return {name: values for name, values in arguments.items() if self._takes_any or name in self._named}

    def _call(self, arguments: dict[str, list[Any]]) -> Any:
        try:
            returned = self._function(**arguments)
            if not inspect.iscoroutine(returned):
                return returned
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has an event loop already.
                return thread.submit(asyncio.run, returned).result()
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise MetricFault(
                f"{self._label} raised {type(error).__name__} in {frame.filename}, line {frame.lineno}: "
                f"{brief(error).rstrip('.')}. Mend the function."
            ) from error

    def _checked(self, value: Any, answer: Answer) -> float | None:
        number = value.tolist() if hasattr(value, "tolist") else value
        if number is None:
            return None
        if isinstance(number, Real) and math.isfinite(number):
            return float(number)
        raise MetricFault(
            f"{self._label} returned {repr(value)[:60]} for {answer.case.origin.place}. "
            "Return a finite number, or None where it does not apply."
        )


def _arguments(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """A completion is a list of one turn where its prompt is a list of turns, and otherwise text."""
    rows = [answer.case.origin.content for answer in answers]
    column_names = dict.fromkeys(name for row in rows for name in row.columns)
    return {
        "reference": [answer.case.reference for answer in answers],  # A column of that name replaces it.
        **{name: [row.columns.get(name) for row in rows] for name in column_names},
        "prompts": [row.prompt for row in rows],
        "completions": [
            answer.text if isinstance(row.prompt, str) else [{"role": "assistant", "content": answer.text}]
            for answer, row in zip(answers, rows, strict=True)
        ],
        "completion_ids": [list(answer.ids) for answer in answers],
    }
