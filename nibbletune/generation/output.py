"""Answers as JSON Lines. Each is written as it is ready, and the same command finishes a file that was cut short."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nibbletune.generation.assistant import Result
from nibbletune.io import console, files

Write = Callable[[Result], None]


def print_line(result: Result) -> None:
    print(json.dumps(result), flush=True)


class AnswersFile:
    """--output_file. What it already holds stays until all the new answers are there."""

    def __init__(self, name: str, job: str) -> None:
        """`job` is a digest of all that decides the answers. Nothing is written yet."""
        path = Path(name).expanduser()
        self.is_stream = files.is_stream(path)
        self.path = path if self.is_stream else path.resolve()
        self._job = job
        self._marker = self.path.with_name(f".{self.path.name}.unfinished")  # It says which job writes, and where.

        earlier = files.read_json(self._marker) if self._marker.is_file() else {}
        resumes = earlier.get("job") == job
        is_taken = not self.is_stream and self.path.exists() and self.path.stat().st_size > 0
        self._is_aside = bool(earlier.get("is_aside")) if resumes else is_taken
        self._growing = Path(f"{self.path}{files.PARTIAL}") if self._is_aside else self.path
        self.done = _whole_lines(self._growing) if resumes else []
        if earlier and not resumes:
            console.notice(f"{name} was begun with another model, other prompts or other options, so it starts again.")

    @contextmanager
    def writing(self) -> Iterator[Write]:
        """Yields a function that adds a line after those that are `done`."""
        if self._is_aside:
            console.notice(f"the answers go to {self._growing}, which replaces {self.path} at the end.")
        if not self.is_stream:
            files.write_text(self._growing, "".join(map(_line, self.done)))
            files.write_json(self._marker, {"job": self._job, "is_aside": self._is_aside})
        with files.reporting_full_disk(self.path), self._growing.open("a", encoding="utf-8") as file:
            yield lambda result: print(_line(result), end="", file=file, flush=True)
        if not self.is_stream:
            self._growing.replace(self.path)
            self._marker.unlink()


def _line(result: Result) -> str:
    return json.dumps(result, ensure_ascii=False) + "\n"


def _whole_lines(path: Path) -> list[Result]:
    """Up to the first that is cut or damaged."""
    results = []
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for line in file:
            results.append(json.loads(line))
    return results
