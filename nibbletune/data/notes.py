"""What can be noted of a row while it is tokenized. `row_stats.py` counts the rows with each note."""

from enum import StrEnum


class Note(StrEnum):
    """One fact about a row. `runs/migrations.py` names some by their values, so the values must stay."""

    READ = "read"  # Every row.

    # Why it was dropped.
    BAD = "bad"  # It is broken, and --skip_bad_rows is on.
    NO_ANSWER = "no_answer"
    BAD_ANSWER = "bad_answer"  # Its label says so.
    EQUAL = "equal"  # Its chosen and its rejected answer are the same.
    TOO_LONG = "too_long"

    # What part of it is trained.
    CUT = "cut"
    SPLIT = "split"  # A long text became several examples.
    WHOLE = "whole"  # It is trained as it stands, with no template around it.
    VERBATIM = "verbatim"  # It brings its own control tokens.
    ENDS_IN_STOP = "ends_in_stop"  # An answer brings its own stop token, which is trained once.
    QUOTES_TOKENS = "quotes_tokens"  # It mentions control tokens, which stay text.
    UNANSWERED_END = "unanswered_end"  # The turns after its last answer were dropped.
    UNTRAINED_TURNS = "untrained_turns"  # It marks answers as context only.
    EMPTY_TURNS = "empty_turns"  # Empty answers became context.
    UNUSED_REJECTED = "unused_rejected"  # It has a rejected answer that the objective has no use for.

    # What the template or the tokenizer did to it.
    UNPROMPTED = "unprompted"  # It opens with a greeting that the template has no prompt for, so that is context.
    REWRITTEN = "rewritten"  # The template rewrites earlier turns, so a later answer needs a new sequence.
    RESPACED = "respaced"  # An answer has other tokens once it is part of a prompt, with the same result.
    COMPLETED = "completed"  # The template does not follow its own generation prompt, or drops reasoning.
    TRIMMED = "trimmed"  # The template trims the white space around an answer.
    LOSES_TEXT = "loses_text"  # The template leaves out or changes text of an answer.
    LOSES_CALLS = "loses_calls"  # The template leaves out tool calls.
    CONTEXT_REASONING = "context_reasoning"  # The template leaves out the reasoning of turns that are context.

    # What it has.
    FURTHER_COLUMNS = "further_columns"  # A passage, choices or a solution, in a column of their own.
    PICTURES = "pictures"
    TOOLS = "tools"
    UNUSUAL_TOOLS = "unusual_tools"  # A server would drop or reorder keys of its tools.
    REASONING = "reasoning"
    SYSTEM = "system"
    REFERENCE = "reference"  # It is kept as a prompt, and came with an answer.
