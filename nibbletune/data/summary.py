"""What will be trained, in words: the short form for every run, and the long one for --dry_run."""

import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

from nibbletune.config.options import PromptOptions
from nibbletune.data.cache import TokenCache
from nibbletune.data.chat import generation_prompt
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import CHOSEN, REJECTED, SIDES, RowKind, TokenSequence
from nibbletune.data.notes import Note
from nibbletune.io import console
from nibbletune.pictures.gallery import Picture

_FATES = {  # Each follows a count of rows, in the source's line of the summary.
    Note.CUT: "cut",
    Note.SPLIT: "split into several examples",
    Note.TOO_LONG: "dropped as too long",
    Note.NO_ANSWER: "dropped for having no answer",
    Note.BAD_ANSWER: "dropped for an answer labelled as bad",
    Note.EQUAL: "dropped for having two equal answers",
    Note.BAD: "skipped as broken",
    Note.UNANSWERED_END: "ended at their last answer",
    Note.UNTRAINED_TURNS: "have answers marked as context only",
    Note.TRIMMED: "have answers whose outer white space the template trims",
    Note.UNPROMPTED: "open with a greeting that is context only",
    Note.EMPTY_TURNS: "have empty answers that are context only",
    Note.CONTEXT_REASONING: "have reasoning in context turns, which the template leaves out of every prompt",
    Note.QUOTES_TOKENS: "quote control tokens, which stay text",
    Note.ENDS_IN_STOP: "have answers that end in a stop token, which is trained once",
    Note.VERBATIM: "bring their own control tokens and are trained as written",
}
_NOTICES = {
    Note.UNUSUAL_TOOLS: (
        "in {rows}, llama.cpp would write a tool otherwise: it keeps only name, description and parameters, in that "
        "order."
    ),
    Note.REWRITTEN: (
        "the template rewrites earlier turns, so in {rows} each answer is trained in a sequence of its own, with the "
        "context that it will have."
    ),
    Note.RESPACED: (
        "in a prompt, this tokenizer puts a space after each added token. So in {rows}, an answer that follows one "
        "with such a token is trained in a sequence of its own, with the prompt that a server builds."
    ),
    Note.COMPLETED: (
        "in {rows}, the template drops reasoning or does not follow its own generation prompt. The prompt is kept, and "
        "completed to a well-formed answer."
    ),
    Note.LOSES_TEXT: (
        "in {rows}, the template leaves out or changes text of an answer. --dry_run shows what is trained."
    ),
    Note.LOSES_CALLS: "in {rows}, the template leaves out calls. --dry_run shows what is trained.",
    Note.BAD_ANSWER: (
        "the label column marks the answers of {rows} as bad, so they are not trained. --objective kto would learn to "
        "avoid them. If the column means something else, pass --columns label="
    ),
    Note.UNUSED_REJECTED: (
        "only the chosen answers of {rows} are trained. --objective dpo would also learn to prefer them to the "
        "rejected ones."
    ),
}
# llama.cpp takes these for control tokens by their names, whatever a file says of them.
_LLAMA_CPP_CONTROL_TOKENS = re.compile(
    r"<(EOT|PRE|SUF|MID|PAD|REPO|end_of_turn|\|(end|im_end|eo[tm]_id|return|call|fim_\w+)\|)>"
)
_SHOWN_CHARACTERS = 600
_SHOWN_SCHEMAS = 6
_SHOWN_COLUMNS = 12
_SHOWN_SIZES = 12
_HISTOGRAM_BINS = 8
_HISTOGRAM_WIDTH = 40


def short(data: Data) -> dict[str, str]:
    """The data's lines in a run's summary, by their headings."""
    train_set = data.train_set
    headings = dict(zip(train_set.caches, ("data", "mixed-in data"), strict=False))
    lines = {headings.get(cache, "held-out data"): f"{cache.name}: {_fates(cache)}" for cache in data.caches}
    lines["columns"] = _columns(train_set)
    lines["examples"] = _examples(data)
    if data.pictures:
        lines["pictures"] = _pictures(data)
    if train_set.compares:
        lines["answers"] = _sides(train_set)
    tokens = int(train_set.column("tokens").sum())
    if train_set.holds_prompts:
        lines["prompts"] = f"{tokens:,} tokens; {console.counted(data.rows_with(Note.REFERENCE), 'reference answer')}"
    else:
        lines["tokens"] = f"{tokens:,}, of which {min(1, train_set.trained_tokens() / tokens):.0%} are trained"
    return lines


def _fates(cache: TokenCache) -> str:
    counts = cache.stats.counts
    fates = [f"{counts[note]:,} {wording}" for note, wording in _FATES.items() if counts[note]]
    return ", ".join([f"{console.counted(counts[Note.READ], 'row')} read", *(fates or ["0 cut, 0 dropped"])])


def _columns(train_set: Dataset) -> str:
    descriptions = []
    for cache in train_set.caches:
        has_several = len(cache.stats.schemas) > 1
        for schema, count in cache.stats.schemas.most_common(_SHOWN_SCHEMAS):
            descriptions.append(f"{schema} ({console.counted(count, 'row')})" if has_several else schema)
    return "; ".join(descriptions)


def _examples(data: Data) -> str:
    if data.is_all_evaluated:
        return f"{len(data.eval_set):,} to evaluate"
    hashes = data.train_set.column("hash")
    duplicated = len(hashes) - len(np.unique(hashes))
    return (
        f"{len(data.train_set):,} to train on ({duplicated:,} duplicated), "
        f"{len(data.eval_set):,} held out ({data.held_out_in_training():,} of them also in training)"
    )


def _pictures(data: Data) -> str:
    least = min(picture.tokens for picture in data.pictures)
    most = max(picture.tokens for picture in data.pictures)
    costs = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    return f"{len(data.pictures):,} distinct, of {costs} tokens each (see --max_pixels)"


def _sides(train_set: Dataset) -> str:
    chosen = len(train_set.with_side(CHOSEN))
    rejected = len(train_set.with_side(REJECTED))
    pairs = console.counted(chosen + rejected - len(train_set), "pair")
    return f"{chosen:,} chosen and {rejected:,} rejected, {pairs} among them"


def warn(data: Data, default_type: str, options: PromptOptions) -> None:
    """Print a notice for all that the user may not expect. `default_type` is the prompt type that the flags gave."""
    _warn_of_rows(data, default_type, options)
    _warn_of_template(data, options)
    for name in ("system_prompt", "source_max_len", "target_max_len"):
        if getattr(options, name) and data.rows_with(Note.WHOLE):
            console.notice(f"--{name} has no effect on the rows that are trained whole.")


def _warn_of_rows(data: Data, default_type: str, options: PromptOptions) -> None:
    for cache in data.caches:
        for fault in cache.stats.bad_rows:
            console.notice(f"skipped {fault}.")
        other_types = [name for name in cache.stats.prompt_types if name != default_type]
        if other_types:
            console.notice(f"rows of {cache.name} are laid out as {' and '.join(other_types)}, not as {default_type}.")
    for note, text in _NOTICES.items():
        count = data.rows_with(note)
        if count:
            console.notice(text.format(rows=console.counted(count, "row")))
    unseen = sorted({name for cache in data.caches for name in cache.stats.unused_columns})
    if unseen and data.train_set.kind is RowKind.PROMPT_AND_COLUMNS:
        console.notice(
            f"only the reward functions get {', '.join(unseen[:_SHOWN_COLUMNS])}. --columns input=NAME would show such "
            "a column to the model too."
        )
    if options.train_on_inputs and data.rows_with(Note.UNTRAINED_TURNS):
        console.notice("--train_on_inputs also trains the answers that are marked as context only.")


def _warn_of_template(data: Data, options: PromptOptions) -> None:
    chat = data.chat
    renderer = chat.renderer()
    tools_notice = chat.renderer(has_tools=True).template.tools_notice
    rows_variables = dict(map(json.loads, data.variables))
    chat.warn_of_unread(rows_variables | chat.settings.variables)
    if data.rows_with(Note.TOOLS) and tools_notice:
        console.notice(tools_notice)
    has_system = data.rows_with(Note.SYSTEM) or data.rows_with(Note.TOOLS) or options.system_prompt
    if renderer.template.folds_system and has_system:
        console.notice("the template has no system role, so system text opens the first user turn.")
    if renderer.template.added_heading:
        console.notice(generation_prompt.NOTICE)
    for token in filter(_LLAMA_CPP_CONTROL_TOKENS.fullmatch, chat.visible_tokens):
        console.notice(f"llama.cpp takes {token} for a control token, and will hide it. For GGUF, choose another name.")
    if not renderer.ending.has_stop:
        console.notice("the template ends a turn with no token to stop at, so the last answer also gets the EOS token.")


def long(data: Data) -> str:
    """A histogram of the lengths, and the first, the middle and the last example."""
    count = len(data.train_set)
    lines = ["", "Lengths in tokens", *_histogram(data.train_set.lengths)]
    if data.pictures:
        lines += ["", "Pictures, by their size in pixels", *_costs(data.pictures)]
    for index in sorted({0, count // 2, count - 1}):
        marks = "a prompt" if data.train_set.holds_prompts else "with trained text between [[ and ]]"
        lines += ["", f"Example {index + 1:,}, {marks}"]
        group = data.train_set[index]
        for sequence, side in zip(group.sequences, group.sides, strict=True):
            if data.train_set.compares:
                lines.append(f"--- {SIDES[side]}")
            lines.append(_marked(sequence, data.chat))
    return "\n".join(lines)


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, _HISTOGRAM_BINS + 1).astype(int))
    counts, _ = np.histogram(lengths, edges)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * int(np.ceil(_HISTOGRAM_WIDTH * count / counts.max()))
        yield f"{low:>6} to {high - 1:<6} {count:>9,} {bar}"


def _costs(pictures: list[Picture]) -> Iterator[str]:
    """The tokens of the costliest sizes."""
    by_size: dict[tuple[int, int], list[Picture]] = {}
    for picture in sorted(pictures, key=lambda picture: -picture.tokens):
        by_size.setdefault(picture.size, []).append(picture)
    for (width, height), alike in itertools.islice(by_size.items(), _SHOWN_SIZES):
        others = f" and {len(alike) - 1:,} more" if len(alike) > 1 else ""
        yield f"{width:>6} by {height:<6} {alike[0].tokens:>9,} tokens: {alike[0].path}{others}"
    if len(by_size) > _SHOWN_SIZES:
        yield f"{console.counted(len(by_size) - _SHOWN_SIZES, 'other size')}, with no more tokens"


def _decoded(ids: list[int], chat: ChatFormat) -> str:
    """With each run of a picture's tokens as its length."""
    runs = [list(run) for _, run in itertools.groupby(ids, key=lambda token: token < 0)]
    return "".join(f"({len(run):,} picture tokens)" if run[0] < 0 else chat.tokenizer.decode(run) for run in runs)


def _marked(sequence: TokenSequence, chat: ChatFormat) -> str:
    """The sequence as text, with what is trained between [[ and ]]."""
    stretches = []
    tokens = zip(sequence.ids, sequence.trained, strict=True)
    for is_trained, stretch in itertools.groupby(tokens, key=lambda token: token[1]):
        text = _decoded([int(token_id) for token_id, _ in stretch], chat)
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
        stretches.append(f"[[{text}]]" if is_trained else text)
    return "".join(stretches)
