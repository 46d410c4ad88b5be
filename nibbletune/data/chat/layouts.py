"""The prompt types other than `chat`, as Jinja chat templates too.

Training, generation and the export then share one definition: the template is saved with the tokenizer, and any
server that reads chat templates prompts the model as it was trained.
"""

from nibbletune.data.chat.preambles import default_system, literal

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


def _layout(user: str, cue: str = "", *, after_system: str = "\n", between: str = "\n", lead: str = "") -> str:
    """A template. `user` is an expression of the turn `m`, `cue` asks for the answer, and `lead` begins that."""
    return (
        "{% for m in messages %}"
        f"{{% if m.role == 'system' %}}{{{{ m.content + {literal(after_system)} }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {literal(cue + lead)} + m.content + eos_token }}}}"
        f"{{% if not loop.last %}}{{{{ {literal(between)} }}}}{{% endif %}}"
        f"{{% elif m.role == 'user' %}}{{{{ {user} }}}}"
        "{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {literal(cue)} }}}}{{% endif %}}"
    )


def _alpaca(before_input: str) -> str:
    input_heading = before_input + "### Input:\n"
    user = (
        f"(({literal(_WITH_INPUT)} if m.input else {literal(_WITHOUT_INPUT)}) + '\\n\\n' "
        "if loop.first or messages[loop.index0 - 1].role == 'system' else '') + '### Instruction:\\n' + m.content + "
        f"({literal(input_heading)} + m.input if m.input else '') + '\\n\\n'"
    )
    return _layout(user, "### Response:\n", after_system="\n\n", between="\n\n")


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
