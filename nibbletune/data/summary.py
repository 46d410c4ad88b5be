"""What will be trained, in words: the short form for every run, and the long one for --dry_run."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nibbletune.config.options import PromptOptions
from nibbletune.data.cache import TokenCache
from nibbletune.data.chat import generation_prompt
from nibbletune.data.dataset import Data
from nibbletune.data.groups import CHOSEN, REJECTED, SIDES, TokenSequence
from nibbletune.io import console

_FATES = {
    "cut": "cut",
    "split": "split into several examples",
    "too_long": "dropped as too long",
    "no_answer": "dropped for having no answer",
    "bad_answer": "dropped for an answer labelled as bad",
    "equal": "dropped for having two equal answers",
    "bad": "skipped as broken",
    "unanswered_end": "ended at their last answer",
    "untrained_turns": "have answers marked as context only",
    "trimmed": "have answers whose outer white space the template trims",
    "unprompted": "open with a greeting that is context only",
    "empty_turns": "have empty answers that are context only",
    "context_reasoning": "have reasoning in context turns, which the template leaves out of every prompt",
    "quotes_tokens": "quote control tokens, which stay text",
    "ends_in_stop": "have answers that end in a stop token, which is trained once",
    "verbatim": "bring their own control tokens and are trained as written",
}
# It knows these by name, whatever a file says of them.
_LLAMA_CPPS_OWN = re.compile(r"<(EOT|PRE|SUF|MID|PAD|REPO|end_of_turn|\|(end|im_end|eo[tm]_id|return|call|fim_\w+)\|)>")
_NOTICES = {
    "unusual_tools": "in {rows}, llama.cpp would write a tool otherwise: "
    "it keeps only name, description and parameters, in that order.",
    "rewritten": "the template rewrites earlier turns, so in {rows} each answer is trained in a sequence of its own, "
    "with the context that it will have.",
    "respaced": "in a prompt, this tokenizer puts a space after each added token. So in {rows}, an answer that follows "
    "one with such a token is trained in a sequence of its own, with the prompt that a server builds.",
    "completed": "in {rows}, the template drops reasoning or does not follow its own generation prompt. "
    "The prompt is kept, and completed to a well-formed answer.",
    "loses_text": "in {rows}, the template leaves out or changes text of an answer. --dry_run shows what is trained.",
    "loses_calls": "in {rows}, the template leaves out calls. --dry_run shows what is trained.",
    "bad_answer": "the label column marks the answers of {rows} as bad, so they are not trained. "
    "--objective kto would learn to avoid them. If the column means something else, pass --columns label=",
    "unused_rejected": "only the chosen answers of {rows} are trained. "
    "--objective dpo would also learn to prefer them to the rejected ones.",
}
_SHOWN_CHARACTERS = 600


def short(data: Data) -> dict[str, str]:
    train_set, eval_set = data.train_set, data.eval_set
    names = dict(zip(train_set.caches, ("data", "mixed-in data"), strict=False))
    rows = {names.get(cache, "held-out data"): f"{cache.name}: {_fates(cache)}" for cache in data.caches}
    rows["columns"] = "; ".join(
        schema + (f" ({console.counted(count, 'row')})" if len(cache.stats.schemas) > 1 else "")
        for cache in train_set.caches
        for schema, count in cache.stats.schemas.most_common(6)
    )
    hashes, tokens = train_set.column("hash"), int(train_set.column("tokens").sum())
    rows["examples"] = (
        f"{len(train_set):,} to train on ({len(hashes) - len(np.unique(hashes)):,} duplicated), "
        f"{len(eval_set):,} held out ({data.held_out_in_training():,} of them also in training)"
    )
    if data.is_all_evaluated:
        rows["examples"] = f"{len(eval_set):,} to evaluate"
    if train_set.compares:
        chosen, rejected = (len(train_set.with_side(side)) for side in (CHOSEN, REJECTED))
        pairs = console.counted(chosen + rejected - len(train_set), "pair")
        rows["answers"] = f"{chosen:,} chosen and {rejected:,} rejected, {pairs} among them"
    rows["tokens"] = f"{tokens:,}, of which {min(1, train_set.trained_tokens() / tokens):.0%} are trained"
    return rows


def warn(data: Data, default_type: str, options: PromptOptions) -> None:
    for cache in data.caches:
        for fault in cache.stats.bad_rows:
            console.notice(f"skipped {fault}.")
        if own := [name for name in cache.stats.prompt_types if name != default_type]:
            console.notice(f"rows of {cache.name} are laid out as {' and '.join(own)}, not as {default_type}.")
    for feature, text in _NOTICES.items():
        if count := data.rows_with(feature):
            console.notice(text.format(rows=console.counted(count, "row")))
    if options.train_on_inputs and data.rows_with("untrained_turns"):
        console.notice("--train_on_inputs also trains the answers that are marked as context only.")
    renderer, for_tools = data.chat.renderer(), data.chat.renderer(has_tools=True)
    data.chat.warn_of_unread(dict(map(json.loads, data.variables)) | data.chat.settings.variables)
    if data.rows_with("tools") and for_tools.template.tools_notice:
        console.notice(for_tools.template.tools_notice)
    has_system = data.rows_with("system") or data.rows_with("tools") or options.system_prompt
    if renderer.template.folds_system and has_system:
        console.notice("the template has no system role, so system text opens the first user turn.")
    if renderer.template.added_heading:
        console.notice(generation_prompt.NOTICE)
    for token in filter(_LLAMA_CPPS_OWN.fullmatch, data.chat.visible_tokens):
        console.notice(f"llama.cpp takes {token} for a control token, and will hide it. For GGUF, choose another name.")
    if not renderer.ending.has_stop:
        console.notice("the template ends a turn with no token to stop at, so the last answer also gets the EOS token.")
    for name in ("system_prompt", "source_max_len", "target_max_len"):
        if getattr(options, name) and data.rows_with("whole"):
            console.notice(f"--{name} has no effect on the rows that are trained whole.")


def long(data: Data) -> str:
    count = len(data.train_set)
    lines = ["", "Lengths in tokens", *_histogram(data.train_set.lengths)]
    for index in sorted({0, count // 2, count - 1}):
        lines += ["", f"Example {index + 1:,}, with trained text between [[ and ]]"]
        group = data.train_set[index]
        for sequence, side in zip(group.sequences, group.sides, strict=True):
            lines += [f"--- {SIDES[side]}"] * data.train_set.compares + [_marked(sequence, data.chat.tokenizer)]
    return "\n".join(lines)


def _fates(cache: TokenCache) -> str:
    counts = cache.stats.counts
    fates = [f"{counts[key]:,} {wording}" for key, wording in _FATES.items() if counts[key]]
    return ", ".join([f"{console.counted(counts['read'], 'row')} read", *(fates or ["0 cut, 0 dropped"])])


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int))
    counts, _ = np.histogram(lengths, edges)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        yield f"{low:>6} to {high - 1:<6} {count:>9,} {'#' * int(np.ceil(40 * count / counts.max()))}"


def _marked(sequence: TokenSequence, tokenizer: Any) -> str:
    parts = []
    for trained, tokens in itertools.groupby(
        zip(sequence.ids, sequence.trained, strict=True), key=lambda token: token[1]
    ):
        text = tokenizer.decode([int(token) for token, _ in tokens])
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts)
