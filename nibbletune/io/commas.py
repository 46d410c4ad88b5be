"""Lists whose items may hold commas of their own."""

import re

# An apostrophe that follows a letter opens no quotation.
_MARKS = re.compile(r"""(?<!\\)"(?:\\.|[^"\\])*+"|(?<![\w\\])'(?:\\.|[^'\\])*+'|[][{},]""", re.DOTALL)


def split(text: str) -> list[str]:
    """At each comma outside brackets, braces and quotes."""
    items, start, depth = [], 0, 0
    for mark in _MARKS.finditer(text):
        if mark[0] in ("[", "{"):
            depth += 1
        elif mark[0] in ("]", "}"):
            depth = max(depth - 1, 0)
        elif mark[0] == "," and not depth:
            items.append(text[start : mark.start()])
            start = mark.end()
    return [*items, text[start:]]
