"""A user's function as a metric. It is called as TRL calls a reward function."""

import asyncio
import copy
import inspect
import itertools
import math
import sysconfig
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Real
from typing import Any

from nibbletune.cli import functions
from nibbletune.data.chat.reasoning import THINK
from nibbletune.data.messages import Message
from nibbletune.io import console
from nibbletune.io.errors import UsageError, brief
from nibbletune.scoring.scores import Answer, Metric, Score


class MetricFault(UsageError):
    """A user's function has raised, or returned something else than a number for each answer."""


class _Raised(Exception):
    """Carries an error from the user's own code."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class UserMetric(Metric):
    """Calls the function once for all answers, by keyword, with a list for each argument that it takes."""

    is_free_form = True

    def __init__(self, location: str, flag: str, is_reward: bool = False) -> None:
        """`location` is FILE.py:NAME or a dotted path, as `flag` gave it."""
        self.name = functions.name_of(location)
        # What the last call gave to `log_metric` and to `log_extra`.
        self.logged_figures: dict[str, float] = {}
        self.logged_columns: dict[str, list[Any]] = {}
        self._is_reward = is_reward
        self._label = f"{flag} {location}"
        self._function: Callable[..., Any] = functions.load(location, flag)
        parameters = inspect.signature(self._function).parameters.values()
        self._finds_references_right = False
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    @property
    def columns(self) -> set[str]:
        """Those that it asks for by name."""
        return self._named.keys() - {"prompts", "completions", "completion_ids", "trainer_state", *self._loggers()}

    def __call__(self, answers: Sequence[Answer]) -> list[Score]:
        values = self.values(answers)
        scores = Score.of(self.name, answers, values)
        if not scores:
            console.notice(f"{self._label} returned None for every answer, so it has no score.")
        return [score._replace(are_verdicts=self.gives_verdicts(values)) for score in scores]

    def gives_verdicts(self, values: Sequence[float | None]) -> bool:
        return self._finds_references_right or any(isinstance(value, bool) for value in values)

    def try_on(self, references: Sequence[Answer]) -> None:
        """This also shows whether its 1 means right. A penalty's marks may be all 0, and a length's all 1."""
        self._finds_references_right = set(self.values(references)) - {None} == {1}

    def values(self, answers: Sequence[Answer]) -> list[float | None]:
        try:
            returned = self._call(answers)
        except _Raised as raised:
            raise MetricFault(self._explain(raised.error, answers)) from raised.error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            what = console.counted(len(values), "value") if isinstance(values, list | tuple) else repr(values)[:60]
            raise MetricFault(
                f"{self._label} returned {what} for {console.counted(len(answers), 'completion')}. "
                "Return a list with a number for each."
            )
        return [self._checked(value, answer) for value, answer in zip(values, answers, strict=True)]

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, parameter in self._named.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise MetricFault(
                    f"{self._label} takes `{name}`, which is no column of the data. "
                    f"It can take: {', '.join(arguments)}."
                )
        return {name: values for name, values in arguments.items() if self._takes_any or name in self._named}

    def _loggers(self) -> dict[str, Callable[[str, Any], None]]:
        return {
            "log_metric": lambda name, value: self.logged_figures.update({name: float(value)}),
            "log_extra": lambda name, values: self.logged_columns.update({name: list(values)}),
        }

    def _call(self, answers: Sequence[Answer]) -> Any:
        self.logged_figures = {}
        self.logged_columns = {}
        loggers = {name: log for name, log in self._loggers().items() if self._is_reward or name in self._named}
        arguments = copy.deepcopy(
            self._accepted(_arguments(answers, self._is_reward) | loggers)
        )  # It may change what it gets.
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                return asyncio.run_coroutine_threadsafe(returned, _event_loop()).result()
            return returned
        except Exception as error:
            raise _Raised(error) from error

    def _explain(self, error: Exception, answers: Sequence[Answer]) -> str:
        frame = _last_own_frame(error)
        is_text = isinstance(answers[0].case.origin.content.prompt, str)
        hint = " Where a prompt is a text, so is its completion." if is_text and type(error) is TypeError else ""
        return (
            f"{self._label} raised {type(error).__name__} in {frame.filename}, line {frame.lineno}, "
            f"for {self._place_of_fault(answers)}: {brief(error).rstrip('.')}. Mend the function.{hint}"
        )

    def _place_of_fault(self, answers: Sequence[Answer]) -> str:
        """The first row on whose answers alone the function raises."""
        by_place = {
            place: list(its_answers)
            for place, its_answers in itertools.groupby(answers, lambda answer: answer.case.origin.place)
        }
        for place, its_answers in by_place.items():
            try:
                self._call(its_answers)
            except _Raised:
                return place
        first, *others = by_place
        return f"{first} and {console.counted(len(others), 'other row')} together" if others else first

    def _checked(self, value: Any, answer: Answer) -> float | None:
        number = value.tolist() if hasattr(value, "tolist") else value
        is_nan = isinstance(number, float) and math.isnan(number)
        # TRL takes the two alike. In training, a NaN is more often a slip, which would silently cost a reward.
        if number is None or (is_nan and not self._is_reward):
            return None
        if isinstance(number, Real) and math.isfinite(number):
            return number if isinstance(number, bool) else float(number)
        raise MetricFault(
            f"{self._label} returned {repr(value)[:60]} for {answer.case.origin.place}. "
            "Return a finite number, or None where it does not apply."
        )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's clients and locks belong to it. A notebook's thread has its own already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _last_own_frame(error: Exception) -> traceback.FrameSummary:
    """In the user's code, and not in a library that it has called."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), __file__, "<frozen")
    return [frames[-1], *(frame for frame in frames if not frame.filename.startswith(libraries))][-1]


def _completion(answer: Answer, is_for_reward: bool) -> str | list[Message]:
    """A list of one turn where its prompt is a list of turns, or else a text."""
    prompt = answer.case.origin.content.prompt
    if not isinstance(prompt, str):
        return [{"role": "assistant", "content": answer.text}]
    if is_for_reward and THINK.opens(prompt):  # TRL's functions expect only what goes on from the prompt.
        return answer.text.removeprefix(THINK.opening)
    return answer.text


def _arguments(answers: Sequence[Answer], is_for_reward: bool) -> dict[str, Any]:
    rows = [answer.case.origin.content for answer in answers]
    column_names = dict.fromkeys(name for row in rows for name in row.columns)
    return {
        "reference": [answer.case.reference for answer in answers],  # A column of that name replaces it.
        **{name: [row.columns.get(name) for row in rows] for name in column_names},
        "prompts": [row.prompt for row in rows],
        "completions": [_completion(answer, is_for_reward) for answer in answers],
        "completion_ids": [list(answer.ids) for answer in answers],
        "trainer_state": answers[0].trainer_state,
    }
