"""Every prompt format as a Jinja chat template.

Training, generation and the export then share one definition: the template is saved with the tokenizer, and any
server that reads chat templates prompts the model as it was trained. What a model's own template lacks (a default
system prompt, a system role, tools) is added by a preamble that rewrites `messages` before the template sees them.
"""

import json
from typing import Any

_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)
_WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _layout(user: str, cue: str = "", *, after_system: str = "\n", between: str = "\n", lead: str = "") -> str:
    """`user` is an expression of the turn `m`; `cue` asks for the answer; `lead` is the first text of an answer."""
    return (
        "{% for m in messages %}"
        f"{{% if m.role == 'system' %}}{{{{ m.content + {_literal(after_system)} }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {_literal(cue + lead)} + m.content + eos_token }}}}"
        f"{{% if not loop.last %}}{{{{ {_literal(between)} }}}}{{% endif %}}"
        f"{{% elif m.role == 'user' %}}{{{{ {user} }}}}"
        "{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {_literal(cue)} }}}}{{% endif %}}"
    )


def _alpaca(before_input: str) -> str:
    user = (
        f"(({_literal(_WITH_INPUT)} if m.input else {_literal(_WITHOUT_INPUT)}) + '\\n\\n' "
        "if loop.first or messages[loop.index0 - 1].role == 'system' else '') + '### Instruction:\\n' + m.content + "
        f"({_literal(before_input + '### Input:' + chr(10))} + m.input if m.input else '') + '\\n\\n'"
    )
    return _layout(user, "### Response:\n", after_system="\n\n", between="\n\n")


def default_system(text: str) -> str:
    return (
        "{% if messages[0].role != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': {_literal(text)}}}] + messages %}}"
        "{% endif %}"
    )


def remove_default_system(tokenizer: Any, text: str | None) -> None:
    if text and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix(default_system(text))


_INPUT_ON_NEXT_LINE = "m.content + ('\\n' + m.input if m.input else '')"
LAYOUTS = {
    "alpaca": _alpaca("\n\n"),
    "instruct": _alpaca("\n"),
    "plain": _layout("m.content + (': ' + m.input if m.input else '') + '\\n'"),
    "human_bot": _layout(f"'<human>: ' + {_INPUT_ON_NEXT_LINE} + '\\n'", "<bot>:"),
    "vicuna": default_system(_VICUNA_SYSTEM)
    + _layout(f"'USER: ' + {_INPUT_ON_NEXT_LINE} + ' '", "ASSISTANT:", after_system=" ", between="", lead=" "),
    "raw": _layout(_INPUT_ON_NEXT_LINE, between=""),
}

SYSTEM_IN_FIRST_TURN = (
    "{% if messages[0].role == 'system' and messages | length > 1 %}"
    "{% set messages = [{'role': messages[1].role, 'content': messages[0].content + '\\n\\n' + messages[1].content}]"
    " + messages[2:] %}"
    "{% endif %}"
)

TOOLS_AS_TEXT = (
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
    "{% if tools %}"
    "{% set rewritten.text = 'You can call these tools:\\n<tools>\\n' %}"
    "{% for tool in tools %}{% set rewritten.text = rewritten.text + (tool | tojson) + '\\n' %}{% endfor %}"
    "{% set rewritten.text = rewritten.text + '</tools>' %}"
    "{% if messages[0].role == 'system' %}"
    "{% set messages = [{'role': 'system', 'content': messages[0].content + '\\n\\n' + rewritten.text}]"
    " + messages[1:] %}"
    "{% else %}{% set messages = [{'role': 'system', 'content': rewritten.text}] + messages %}"
    "{% endif %}{% endif %}"
    "{% set tools = none %}"
)
