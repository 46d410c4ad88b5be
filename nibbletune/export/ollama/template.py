"""A Go template that prompts as the trained one does: each part of a conversation, after the text that leads to it."""

import itertools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from nibbletune.data.chat.format import ChatFormat
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.ollama import samples
from nibbletune.export.ollama.samples import Part, Spelling, ToolList, Untranslatable
from nibbletune.io.errors import BadRow

_PLAIN = ("Q", "QAQ", "QAQAQ", "QTAQ")
_TOOL_USE = ("QCR", "QCRCR", "QCCRR", "QACRCR", "QCRACR", "QTCRTCR", "QTACR")

# Ollama gives JSON with no spaces and with HTML's characters escaped. The model has seen Python's.
_JSON = r"""{{ define "NAME" }}{{ $rest := . }}{{ $quoted := false }}{{ $indent := "" }}
{{- range len . }}{{ if $rest }}{{ $next := slice $rest 0 1 }}
{{- if eq $next `\` }}{{ $next = slice $rest 0 2 }}{{ if eq $next `\u` }}{{ $next = slice $rest 0 6 }}{{ end }}
{{- else if eq $next `"` }}{{ $quoted = not $quoted }}{{ end }}{{ $rest = slice $rest (len $next) }}
{{- if eq $next `\u003c` }}<{{ else if eq $next `\u003e` }}>{{ else if eq $next `\u0026` }}&
{{- else if $quoted }}{{ $next }}{{ else if eq $next ":" }}: LAYOUT{{ else }}{{ $next }}{{ end }}
{{- end }}{{ end }}{{ end }}"""
_LAYOUTS = {
    "json": '{{ else if eq $next "," }}, ',
    "indented json": '{{ else if eq $next "," }},\n{{ $indent }}'
    '{{ else if eq $next "{" "[" }}{{ $indent = print $indent "    " }}{{ $next }}\n{{ $indent }}'
    '{{ else if eq $next "}" "]" }}{{ $indent = slice $indent 4 }}\n{{ $indent }}{{ $next }}',
}
# With the keys in their usual order, which Ollama's own JSON has not.
_TOOL = (
    '{{ $required := "" }}{{ with .Function.Parameters.Required }}'
    '{{ $required = print `,"required":` (json .) }}{{ end }}'
    '{{ $function := printf `{"name":%s,"description":%s,"parameters":{"type":"object","properties":%s%s}}` '
    "(json .Function.Name) (json .Function.Description) .Function.Parameters.Properties $required }}"
    '{{ $tool := printf `{"type":"function","function":%s}` $function }}'
)


class Setting(NamedTuple):
    thinks: bool
    system: bool
    tools: bool


_CONDITIONS = (".Think", ".System", ".Tools")


class GoTemplate:
    def __init__(self, chat: ChatFormat, has_tools: bool, thinks: bool) -> None:
        """Raises Untranslatable."""
        self.chat, self.has_tools, self.thinks = chat, has_tools, thinks
        self.prompting = Prompting.of(chat)
        self.is_exact = True  # Whether the samples agree with each other on what leads to a part.
        self.spellings: dict[Part, Spelling] = {}
        self.openings: dict[Setting, str] = {}
        self.leads: dict[tuple[bool, Part, Part], str] = {}
        self.cues: dict[tuple[bool, Part], str] = {}
        with_tools = [f"{sample}{end}" for sample in _TOOL_USE for end in ("", "AQ")] + ["QCRQ"]
        for setting in itertools.starmap(
            Setting, itertools.product({False, thinks}, (False, True), {False, has_tools})
        ):
            for sample in (*_PLAIN, *with_tools * setting.tools):
                if setting.thinks or Part.THOUGHT not in sample:
                    self._learn(sample, setting)

    def __str__(self) -> str:
        return "".join([*self._definitions(), self._tags(), self._opening(), self._messages(), self._cue()])

    def _learn(self, sample: str, setting: Setting) -> None:
        variables = self.chat.renderer().template.switch(setting.thinks) if self.thinks else {}
        try:
            first, *steps, end = samples.steps(self.chat, sample, variables, setting.system, setting.tools)
        except (BadRow, Untranslatable):
            if sample in ("Q", "QCR"):
                raise
            return  # Llama 3 takes one call at a time and no text beside it, and Gemma 3 no question after a result.
        self._note(self.openings, setting, self.prompting.spaces.opening + first.text)
        self._note(self.cues, (setting.thinks, end.before), end.text)
        for step in steps:
            self._note(self.leads, (step.is_latest, step.before, step.part), step.text)
        self.spellings |= {step.part: step.spelling for step in (first, *steps) if step.spelling}

    def _note(self, table: dict[Any, str], key: object, text: str) -> None:
        text = self.prompting.text(text)
        self.is_exact &= table.setdefault(key, text) == text

    def _definitions(self) -> list[str]:
        body = self._opening() + self._messages()
        used = {name: layout for name, layout in _LAYOUTS.items() if f'template "{name}"' in body}
        return [_JSON.replace("NAME", name).replace("LAYOUT", layout) for name, layout in used.items()]

    def _tags(self) -> str:
        """Ollama finds the marks of calls and thoughts by reading the template, so a dead branch shows it them."""
        renderer, shown = self.chat.renderer(), ""
        if self.has_tools:
            shown += f"{{{{ if .ToolCalls }}}}{samples.call_mark(self.chat)} {{{{ end }}}}"
        if self.thinks:
            frame, marks = renderer.frame, renderer.template.marks
            opening, closing = (
                frame.before_reasoning.strip() or marks.opening,
                frame.after_reasoning.strip() or marks.closing,
            )
            shown += f"{{{{ if .Thinking }}}}{opening}{{{{ .Thinking }}}}{closing}{{{{ end }}}}"
        return f"{{{{ if false }}}}{{{{ range .Messages }}}}{shown}{{{{ end }}}}{{{{ end }}}}" if shown else ""

    def _opening(self, *settled: bool) -> str:
        """A choice on each of a setting's fields, where that makes a difference."""
        if len(settled) < len(_CONDITIONS):
            is_possible = (self.thinks, True, self.has_tools)[len(settled)]
            return _either(
                _CONDITIONS[len(settled)], self._opening(*settled, is_possible), self._opening(*settled, False)
            )
        if not (setting := Setting(*settled)).tools:
            return _literal(self.openings[setting])
        before, spelling, separator, after = ToolList.within(self.openings[setting])
        each = f"{{{{ if $index }}}}{_literal(separator)}{{{{ end }}}}{_TOOL}{spelling.go}"
        return f"{_literal(before)}{{{{ range $index, $_ := .Tools }}}}{each}{{{{ end }}}}{_literal(after)}"

    def _messages(self) -> str:
        answer = _choice([(".Thinking", self._part(Part.THOUGHT))]) if Part.THOUGHT in self.spellings else ""
        roles = [('eq .Role "user"', self._part(Part.QUESTION))]
        if self.has_tools:
            calls = f"{{{{ range .ToolCalls }}}}{self._part(Part.CALL)}{self._part(Part.ARGUMENTS)}{{{{ end }}}}"
            has_text = (
                "or .Content (not .ToolCalls)" if (True, Part.ANSWER, Part.CALL) in self.leads else "not .ToolCalls"
            )
            answer += _choice([(has_text, self._part(Part.ANSWER))]) + calls
            roles.append(('eq .Role "tool"', self._part(Part.RESULT)))
        else:
            answer += self._part(Part.ANSWER)
        return (
            "{{ $asked := -1 }}{{ range $index, $_ := .Messages }}"
            '{{ if eq .Role "user" }}{{ $asked = $index }}{{ end }}{{ end }}'
            '{{ $last := "^" }}{{ range $index, $_ := .Messages }}'
            + _choice([*roles, ('eq .Role "assistant"', answer)])
            + "{{ end }}"
        )

    def _part(self, part: Part) -> str:
        latest, earlier = (_after(self._leads_to(part, is_latest)) for is_latest in (True, False))
        lead = _either("gt $index $asked", latest, earlier)
        return f'{lead}{self.spellings[part].go}{{{{ $last = "{part}" }}}}'

    def _leads_to(self, part: Part, is_latest: bool) -> dict[Part, str]:
        """Where no sample has a pair of parts on one side of the last question, the other side's stands in."""
        leads = sorted(self.leads.items(), key=lambda item: item[0][0] == is_latest)
        return {before: text for (_, before, own), text in leads if own == part}

    def _cue(self) -> str:
        cues = (
            {part: text for (own, part), text in self.cues.items() if own == thinks} for thinks in (self.thinks, False)
        )
        return _either(".Think", *map(_after, cues))


def _either(condition: str, text: str, otherwise: str) -> str:
    return text if text == otherwise else _choice([(condition, text)], otherwise)


def _after(leads: dict[Part, str]) -> str:
    return _choice((f'eq $last "{before}"', _literal(text)) for before, text in sorted(leads.items()) if text)


def _choice(branches: Iterable[tuple[str, str]], otherwise: str = "") -> str:
    chain = "{{ else ".join(f"if {condition} }}}}{text}" for condition, text in branches)
    return "{{ " + chain + "{{ else }}" * bool(otherwise) + otherwise + "{{ end }}" if chain else otherwise


def _literal(text: str) -> str:
    """As a Go string, where no brace begins an action and no quotation mark ends the Modelfile's text."""
    quoted = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    for stand_in, field in ((samples.SYSTEM, "$.System"), (samples.TOOL_NAME, ".ToolName")):
        quoted = quoted.replace(stand_in, f'" }}}}{{{{ {field} }}}}{{{{ "')
    return f"{{{{ {quoted} }}}}".replace('{{ "" }}', "")
