"""Prompts as a tree, in which what several begin with is there once."""

import itertools
from dataclasses import dataclass

import numpy as np

from nibbletune.data.packing import MIN_SHARED_TOKENS, common_prefix


@dataclass(eq=False)
class Span:
    """A run of tokens, which goes on from those of its parent."""

    ids: np.ndarray
    start: int  # The position of its first token.
    parent: "Span | None"

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    def ancestors(self) -> list["Span"]:
        """From the root to its parent."""
        found = []
        span = self.parent
        while span:
            found.append(span)
            span = span.parent
        return found[::-1]


def leaves(prompts: list[list[int]]) -> list[Span]:
    """For each prompt, the span that is its alone, and may be empty. Its ancestors are shared with other prompts.

    A prompt's last token is left out. The first decoding step reads that, so only decoding steps need logits.
    """
    bodies = [np.array(prompt[:-1], np.int64) for prompt in prompts]
    found: dict[int, Span] = {}
    # Some prompts, in sorted order, and the last span that they all have.
    branches: list[tuple[list[int], Span | None]] = [(sorted(range(len(prompts)), key=lambda i: prompts[i][:-1]), None)]
    while branches:
        members, parent = branches.pop()
        start = parent.end if parent else 0
        first = bodies[members[0]]
        common = common_prefix(first, bodies[members[-1]])
        if len(members) > 1 and common - start >= MIN_SHARED_TOKENS:
            parent = Span(first[start:common], start, parent)
            start = common
        for index in members:
            if len(bodies[index]) == common:
                found[index] = Span(bodies[index][start:], start, parent)
        next_tokens = {index: bodies[index][common] for index in members if index not in found}
        branches += [(list(branch), parent) for _, branch in itertools.groupby(next_tokens, next_tokens.get)]
    return [found[index] for index in range(len(prompts))]


def shared_by(own_spans: list[Span]) -> list[Span]:
    """All their ancestors, each once, and parents before their children."""
    return list(dict.fromkeys(ancestor for span in own_spans for ancestor in span.ancestors()))
