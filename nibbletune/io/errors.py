"""The ways a command ends without finishing, each with its exit status."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RESUMING = "the same command, with no --overwrite_output_dir, resumes the run."
_PACKAGE = Path(__file__).parents[1]
_LONGEST_BRIEF = 300


class Failure(Exception):
    """A fault that one message explains, so no traceback is shown."""

    status = 1


class UsageError(Failure):
    """Bad input. The message names the cause and the fix. Any further arguments are the problems that it lists."""

    status = 2

    def __str__(self) -> str:
        return self.args[0]


class Problems:
    """Gathers bad input, and raises all of it in one error as its block ends."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None or not self.messages:
            return
        messages = list(dict.fromkeys(self.messages))
        if len(messages) == 1:
            raise UsageError(messages[0])
        listing = "".join(f"\n  {message}" for message in messages)
        raise UsageError(f"{len(messages)} problems:{listing}", *messages)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a `UsageError` from this block, or each problem that it lists, and go on after the block."""
        try:
            yield
        except UsageError as error:
            self.messages += error.args[1:] or error.args


class Diverged(Failure):
    """Training went wrong at these settings, on all ranks alike."""


class OutputLost(Failure):
    """Standard output is closed or full."""


class BadRow(Exception):
    """One row of a data set cannot be used. Whoever catches it adds the file and the line."""


class WrongColumns(BadRow):
    """A row lacks a column that is needed. If the first row has this fault, the whole file has it."""


class UnclearColumn(BadRow):
    """The user has to say what a column is. The row is sound, so skipping it settles nothing."""


class Stopped(Failure):
    """A signal ended the run."""

    def __init__(self, signal_number: int, step: int) -> None:
        saved = f"Step {step} is saved; {RESUMING}" if step else "No step was taken."
        super().__init__(f"stopped by {signal.Signals(signal_number).name} before the run finished. {saved}")
        self.status = 128 + signal_number


@contextmanager
def blaming_the_model(what: str) -> Iterator[None]:
    """An error inside a library's model becomes a message. One in our own code keeps its traceback."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, NotImplementedError, IndexError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if raised_in.is_relative_to(_PACKAGE):
            raise
        raise UsageError(f"{what}: {brief(error)} Choose another model.") from error


def brief(error: BaseException) -> str:
    """The first line of a library's error, which is the part that fits into a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:_LONGEST_BRIEF] if lines else type(error).__name__
