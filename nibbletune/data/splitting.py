"""Which rows are held out, and which are kept under a limit. The seed decides both."""

import numpy as np
from xxhash import xxh3_64_intdigest

from nibbletune.data.messages import TRANSCRIPTS_PROMPT, Conversation
from nibbletune.io import console

_LONGEST_GREETING = 20  # In bytes, without spaces.


def prompt_hash(row: Conversation, cue: str) -> int:
    """Whatever its case and spacing. `cue` is the text by which the chat template asks for an answer."""
    prompt = _prompt_of_turns(row) if row.text is None else _prompt_of_text(row.text, cue)
    letters = (row.context + prompt).casefold().encode(errors="replace")
    return xxh3_64_intdigest(letters.translate(None, b" \t\r\n"))


def _prompt_of_turns(row: Conversation) -> str:
    """All before the first trained answer. Many chats open with one greeting, so an answer to that does not count."""
    texts, asked = [], 0
    for turn in row.messages:
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            texts.append(turn["content"] + turn.get("input", ""))
            asked += len(texts[-1].replace(" ", "").encode(errors="replace")) if turn["role"] == "user" else 0
        elif asked > _LONGEST_GREETING:
            break
    return "".join(texts)


def _prompt_of_text(text: str, cue: str) -> str:
    """A text that is trained whole may be a chat."""
    if transcript := TRANSCRIPTS_PROMPT.match(text):
        return transcript[0]
    return text.partition(cue)[0] if cue else text


def hold_out(prompts: np.ndarray, count: int, most: int, random: np.random.Generator) -> np.ndarray:
    """The places of about `count` rows, and never over `most`. `prompts` has a number for each row's prompt.

    Rows with one prompt stay on one side: a model that has seen a prompt scores well on it for the wrong reason.
    """
    order = random.permutation(len(prompts))
    _, group_of, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    held, room = set(), count
    for group in group_of[order]:
        if not room:
            break
        if group not in held and sizes[group] <= room:
            held.add(group)
            room -= sizes[group]
    if count and not held:
        if sizes.min() > most:
            console.notice("the rows share too few prompts to keep any apart, so held-out prompts are trained too.")
            return order[:count]
        held.add(next(group for group in group_of[order] if sizes[group] == sizes.min()))
    return np.flatnonzero(np.isin(group_of, list(held)))


def sample(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Files are often sorted, so their first rows would be all of a kind."""
    return np.random.default_rng([seed, len(rows)]).permutation(rows)[:count]
