"""Jinja that goes before a chat template and gives it what it lacks, by rewriting `messages` or setting a variable.

It is saved as part of the template, so that any server prompts the model as it was trained.
"""

import datetime
from typing import Any

_DATE_DIRECTIVES = [*"aAbBcdeFHIjmMpSTUwxXyYzZ", "-d", "-m"]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def literal(value: Any) -> str:
    """A value in Jinja. llama.cpp's knows no escapes by number, so other control characters stay as they are."""
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else repr(value)


def default_system(text: str | None) -> str:
    """A preamble that gives this system turn to a chat that has none."""
    if not text:
        return ""
    return (
        "{% if messages[0].role != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': {literal(text)}}}] + messages %}}"
        "{% endif %}"
    )


def default_variables(variables: dict[str, Any]) -> str:
    """A preamble that sets each variable that the caller has not."""
    return "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {literal(value)} %}}{{% endif %}}"
        for name, value in variables.items()
    )


def fixed_date(day: datetime.date) -> str:
    """A preamble that stands in for transformers' clock, which cannot be passed as a variable."""
    filled = "".join(f" | replace('%{name}', {literal(day.strftime(f'%{name}'))})" for name in _DATE_DIRECTIVES)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}{{{{ '' }}}}"


NEVER_THINKING = "{% set enable_thinking = false %}"

CONTENT_AS_PARTS = (
    "{% set rewritten = namespace(turns=[]) %}"
    "{% for m in messages %}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% set rewritten.turns = rewritten.turns + [{'role': m.role, 'content': parts}] %}"
    "{% endfor %}"
    "{% set messages = rewritten.turns %}"
)

SYSTEM_IN_FIRST_TURN = (
    "{% if messages[0].role == 'system' and messages | length > 1 %}"
    "{% set messages = [{'role': messages[1].role, 'content': messages[0].content + '\\n\\n' + messages[1].content}]"
    " + messages[2:] %}"
    "{% endif %}"
)

ARGUMENTS_AS_TEXT = (
    "{% set rewritten = namespace(turns=[], calls=[]) %}"
    "{% for m in messages %}"
    "{% set rewritten.calls = [] %}"
    "{% for call in m.tool_calls or [] %}"
    "{% set text = call.function.arguments if call.function.arguments is string"
    " else call.function.arguments | tojson %}"
    "{% set rewritten.calls = rewritten.calls"
    " + [{'id': call.id or '', 'type': 'function', 'function': {'name': call.function.name, 'arguments': text}}] %}"
    "{% endfor %}"
    "{% set rewritten.turns = rewritten.turns"
    " + [{'role': m.role, 'content': m.content or '', 'tool_calls': rewritten.calls} if rewritten.calls else m] %}"
    "{% endfor %}"
    "{% set messages = rewritten.turns %}"
)

CALLS_AS_TEXT = (
    "{% set rewritten = namespace(turns=[], text='', after_tool=false) %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}"
    "{% set rewritten.text = '<tool_response>\\n' + m.content + '\\n</tool_response>' %}"
    "{% if rewritten.after_tool %}"
    "{% set rewritten.text = rewritten.turns[-1].content + '\\n' + rewritten.text %}"
    "{% set rewritten.turns = rewritten.turns[:-1] %}"
    "{% endif %}"
    "{% set rewritten.turns = rewritten.turns + [{'role': 'user', 'content': rewritten.text}] %}"
    "{% elif m.tool_calls %}"
    "{% set rewritten.text = m.content or '' %}"
    "{% for call in m.tool_calls %}"
    "{% set rewritten.text = rewritten.text + ('\\n' if rewritten.text else '') + '<tool_call>\\n{\"name\": '"
    " + (call.function.name | tojson) + ', \"arguments\": '"
    " + (call.function.arguments if call.function.arguments is string else call.function.arguments | tojson)"
    " + '}\\n</tool_call>' %}"
    "{% endfor %}"
    "{% set rewritten.turns = rewritten.turns + [{'role': 'assistant', 'content': rewritten.text}] %}"
    "{% else %}{% set rewritten.turns = rewritten.turns + [m] %}"
    "{% endif %}"
    "{% set rewritten.after_tool = m.role == 'tool' %}"
    "{% endfor %}"
    "{% set messages = rewritten.turns %}"
)

TOOL_LIST_AS_TEXT = (
    "{% if tools %}"
    "{% set rewritten = namespace(text='You can call these tools:\\n<tools>\\n') %}"
    "{% for tool in tools %}{% set rewritten.text = rewritten.text + (tool | tojson) + '\\n' %}{% endfor %}"
    "{% set rewritten.text = rewritten.text + '</tools>' %}"
    "{% if messages[0].role == 'system' %}"
    "{% set messages = [{'role': 'system', 'content': messages[0].content + '\\n\\n' + rewritten.text}]"
    " + messages[1:] %}"
    "{% else %}{% set messages = [{'role': 'system', 'content': rewritten.text}] + messages %}"
    "{% endif %}{% endif %}"
    "{% set tools = none %}"
)
