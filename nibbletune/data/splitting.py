"""Which rows are held out, and which are kept under a limit. The seed decides both."""

import numpy as np
from xxhash import xxh3_64_intdigest

from nibbletune.data.messages import TRANSCRIPTS_PROMPT, Conversation, is_context_only
from nibbletune.io import console
from nibbletune.pictures import marks

_LONGEST_GREETING = 20  # In bytes, without spaces.


def prompt_hash(row: Conversation, cue: str) -> int:
    """A hash of the row's prompt, whatever its case and spacing. `cue` is how the chat template asks for an answer.

    Pictures alone stand for a prompt that has any, so that no held-out question is about one that was trained.
    """
    if row.has_pictures:
        return xxh3_64_intdigest(" ".join(sorted(set(marks.in_turns(row.messages)))).encode())
    prompt = _prompt_of_turns(row) if row.text is None else _prompt_of_text(row.text, cue)
    letters = (row.context + prompt).casefold().encode(errors="replace")
    return xxh3_64_intdigest(letters.translate(None, b" \t\r\n"))


def _prompt_of_turns(row: Conversation) -> str:
    """All before the first trained answer. Many chats open with one greeting, so an answer to that does not count."""
    texts = []
    user_bytes = 0
    for turn in row.messages:
        is_trained_answer = turn["role"] == "assistant" and not is_context_only(turn)
        if is_trained_answer:
            if user_bytes > _LONGEST_GREETING:
                break
            continue
        text = turn["content"] + turn.get("input", "")
        texts.append(text)
        if turn["role"] == "user":
            user_bytes += len(text.replace(" ", "").encode(errors="replace"))
    return "".join(texts)


def _prompt_of_text(text: str, cue: str) -> str:
    """All of a text that is trained whole, or if it is a chat, all before its first answer."""
    transcript = TRANSCRIPTS_PROMPT.match(text)
    if transcript:
        return transcript[0]
    return text.partition(cue)[0] if cue else text


def hold_out(prompts: np.ndarray, count: int, most: int, random: np.random.Generator) -> np.ndarray:
    """The places of about `count` rows, and never over `most`. `prompts` has a number for each row's prompt.

    Rows with one prompt stay on one side: a model that has seen a prompt scores well on it for the wrong reason.
    """
    order = random.permutation(len(prompts))
    _, prompt_of_row, rows_with_prompt = np.unique(prompts, return_inverse=True, return_counts=True)
    shuffled = prompt_of_row[order]
    held = set()
    room = count
    for prompt in shuffled:
        if not room:
            break
        if prompt not in held and rows_with_prompt[prompt] <= room:
            held.add(prompt)
            room -= rows_with_prompt[prompt]

    if count and not held:  # Every prompt has more than `count` rows, so take the one with the fewest.
        fewest = rows_with_prompt.min()
        if fewest > most:
            console.notice("the rows share too few prompts to keep any apart, so held-out prompts are trained too.")
            return order[:count]
        held.add(next(prompt for prompt in shuffled if rows_with_prompt[prompt] == fewest))
    return np.flatnonzero(np.isin(prompt_of_row, list(held)))


def sample(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` rows at random. Files are often sorted, so their first rows would be all of a kind."""
    return np.random.default_rng([seed, len(rows)]).permutation(rows)[:count]
