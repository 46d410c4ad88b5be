"""A row as a prompt for the model to complete, and the answer that it came with."""

from collections.abc import Sequence
from dataclasses import replace

from nibbletune.config.metrics import user_functions
from nibbletune.data.chat.verbatim import Framing
from nibbletune.data.groups import RowKind
from nibbletune.data.messages import Conversation, Message


def kind_rewarded_by(reward_funcs: Sequence[str]) -> RowKind:
    return RowKind.PROMPT_AND_COLUMNS if user_functions(reward_funcs) else RowKind.PROMPT


def apart_from_answer(row: Conversation, framing: Framing) -> tuple[Conversation, Message | None]:
    """The row without its last turn, if that is an answer, and that turn. A text that stands alone is a question."""
    if row.text is not None:
        row = replace(row, messages=[{"role": "user", "content": row.text}], text=None)
    row = framing.settled(row)
    *earlier, last = row.messages
    if not earlier or last["role"] != "assistant":
        return row, None
    return replace(row, messages=earlier), framing.without_stop(last) if row.is_verbatim else last
