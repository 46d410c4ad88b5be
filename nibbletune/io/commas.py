"""Lists whose items may hold commas of their own."""

import re

# A whole quotation, a bracket, a brace or a comma. An apostrophe that follows a letter opens no quotation.
_MARKS = re.compile(r"""(?<!\\)"(?:\\.|[^"\\])*+"|(?<![\w\\])'(?:\\.|[^'\\])*+'|[][{},]""", re.DOTALL)


def split(text: str) -> list[str]:
    """Split at each comma outside brackets, braces and quotes. Neither csv nor shlex knows of brackets."""
    items = []
    start = 0
    depth = 0
    for mark in _MARKS.finditer(text):
        if mark[0] in ("[", "{"):
            depth += 1
        elif mark[0] in ("]", "}"):
            depth = max(depth - 1, 0)
        elif mark[0] == "," and not depth:
            items.append(text[start : mark.start()])
            start = mark.end()
    return [*items, text[start:]]
