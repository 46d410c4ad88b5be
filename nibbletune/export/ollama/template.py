"""A Go template that prompts as the trained one does.

Sample conversations show what the trained template writes: an opening before the first question, a lead from each part
of a conversation to the next, and a cue after the last part for the model to answer. The Go template writes the same.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from nibbletune.data.chat.format import ChatFormat
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.ollama import samples
from nibbletune.export.ollama.samples import Part, Spelling, ToolList, Untranslatable
from nibbletune.io.errors import BadRow

# The samples, in the letters of `Part`.
_PLAIN = ("Q", "QAQ", "QAQAQ", "QTAQ")
_TOOL_USE = ("QCR", "QCRCR", "QCCRR", "QACRCR", "QCRACR", "QTCRTCR", "QTACR")
_ESSENTIAL = ("Q", "QCR")  # A template may refuse the others.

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
# Sets $tool and $function to a tool's JSON, with the keys in their usual order. Ollama's own JSON has another.
_TOOL = (
    '{{ $required := "" }}{{ with .Function.Parameters.Required }}'
    '{{ $required = print `,"required":` (json .) }}{{ end }}'
    '{{ $function := printf `{"name":%s,"description":%s,"parameters":{"type":"object","properties":%s%s}}` '
    "(json .Function.Name) (json .Function.Description) .Function.Parameters.Properties $required }}"
    '{{ $tool := printf `{"type":"function","function":%s}` $function }}'
)


class Setting(NamedTuple):
    """What a request has besides its turns."""

    thinks: bool
    has_system: bool
    has_tools: bool


class Lead(NamedTuple):
    """A place in a prompt: between two parts, before or after the last question."""

    is_latest: bool
    previous: Part
    part: Part


class GoTemplate:
    """The trained chat template in Go's language, which `str` gives. Creating it may raise Untranslatable."""

    def __init__(self, chat: ChatFormat, has_tools: bool, thinks: bool) -> None:
        self.chat = chat
        self.has_tools = has_tools
        self.thinks = thinks
        self.prompting = Prompting.of(chat)
        self.is_exact = True  # Whether the samples agree with each other on what leads to a part.
        self.spellings: dict[Part, Spelling] = {}
        self.openings: dict[Setting, str] = {}
        self.leads: dict[Lead, str] = {}
        self.cues: dict[tuple[bool, Part], str] = {}  # By whether thinking is on, and by the last part.
        for setting in self._settings():
            for sample in _samples_for(setting):
                self._learn(sample, setting)

    def __str__(self) -> str:
        return "".join([*self._definitions(), self._marks(), self._opening(), self._messages(), self._cue()])

    def _settings(self) -> Iterator[Setting]:
        """Every setting that a request to this model can have."""
        thinking = (False, True) if self.thinks else (False,)
        tools = (False, True) if self.has_tools else (False,)
        for thinks, has_system, has_tools in itertools.product(thinking, (False, True), tools):
            yield Setting(thinks, has_system, has_tools)

    def _learn(self, sample: str, setting: Setting) -> None:
        """Render a sample with the trained template, and record what that writes around its parts."""
        variables = self.chat.renderer().template.switch(setting.thinks) if self.thinks else {}
        try:
            first, *steps, end = samples.steps(self.chat, sample, variables, setting.has_system, setting.has_tools)
        except (BadRow, Untranslatable):
            if sample in _ESSENTIAL:
                raise
            return  # Llama 3 takes one call at a time and no text beside it, and Gemma 3 no question after a result.
        self._record(self.openings, setting, self.prompting.spaces.opening + first.text)
        self._record(self.cues, (setting.thinks, end.previous), end.text)
        for step in steps:
            self._record(self.leads, Lead(step.is_latest, step.previous, step.part), step.text)
        self.spellings |= {step.part: step.spelling for step in (first, *steps) if step.spelling}

    def _record(self, table: dict[Any, str], key: object, text: str) -> None:
        """Keep the text, unless an earlier sample had another in the same place."""
        text = self.prompting.text(text)
        if table.setdefault(key, text) != text:
            self.is_exact = False

    def _definitions(self) -> list[str]:
        """The templates for JSON that the rest calls."""
        body = self._opening() + self._messages()
        used = {name: layout for name, layout in _LAYOUTS.items() if f'template "{name}"' in body}
        return [_JSON.replace("NAME", name).replace("LAYOUT", layout) for name, layout in used.items()]

    def _marks(self) -> str:
        """A dead branch with the marks of calls and thoughts. Ollama finds those by reading the template."""
        marks = ""
        if self.has_tools:
            marks += _if(".ToolCalls", samples.call_mark(self.chat) + " ")
        if self.thinks:
            renderer = self.chat.renderer()
            opening = renderer.frame.before_reasoning.strip() or renderer.template.marks.opening
            closing = renderer.frame.after_reasoning.strip() or renderer.template.marks.closing
            marks += _if(".Thinking", opening + "{{ .Thinking }}" + closing)
        return _if("false", _range(".Messages", marks)) if marks else ""

    def _opening(self) -> str:
        """All that precedes the first question. It branches on each field of a setting that makes a difference."""

        def by_tools(thinks: bool, has_system: bool) -> str:
            with_tools = self._opening_for(Setting(thinks, has_system, self.has_tools))
            without_tools = self._opening_for(Setting(thinks, has_system, has_tools=False))
            return _either(".Tools", with_tools, without_tools)

        def by_system(thinks: bool) -> str:
            return _either(".System", by_tools(thinks, has_system=True), by_tools(thinks, has_system=False))

        return _either(".Think", by_system(self.thinks), by_system(thinks=False))

    def _opening_for(self, setting: Setting) -> str:
        opening = self.openings[setting]
        if not setting.has_tools:
            return _literal(opening)
        tools = ToolList.within(opening)
        one_tool = _if("$index", _literal(tools.separator)) + _TOOL + tools.spelling.go
        return _literal(tools.before) + _range("$index, $_ := .Tools", one_tool) + _literal(tools.after)

    def _messages(self) -> str:
        """The loop over the messages. $asked is the index of the last question, and $last the part written last."""
        by_role = [('eq .Role "user"', self._part(Part.QUESTION))]
        if self.has_tools:
            by_role.append(('eq .Role "tool"', self._part(Part.RESULT)))
        by_role.append(('eq .Role "assistant"', self._assistant_turn()))

        each_message = "$index, $_ := .Messages"
        find_last_question = "{{ $asked := -1 }}" + _range(
            each_message, _if('eq .Role "user"', "{{ $asked = $index }}")
        )
        return find_last_question + '{{ $last := "^" }}' + _range(each_message, _choice(by_role))

    def _assistant_turn(self) -> str:
        thought = _if(".Thinking", self._part(Part.THOUGHT)) if Part.THOUGHT in self.spellings else ""
        answer = self._part(Part.ANSWER)
        if not self.has_tools:
            return thought + answer
        allows_text_before_calls = Lead(is_latest=True, previous=Part.ANSWER, part=Part.CALL) in self.leads
        has_text = "or .Content (not .ToolCalls)" if allows_text_before_calls else "not .ToolCalls"
        calls = _range(".ToolCalls", self._part(Part.CALL) + self._part(Part.ARGUMENTS))
        return thought + _if(has_text, answer) + calls

    def _part(self, part: Part) -> str:
        """A part, after the text that leads to it."""
        latest = _by_last_part(self._leads_to(part, is_latest=True))
        earlier = _by_last_part(self._leads_to(part, is_latest=False))
        lead = _either("gt $index $asked", latest, earlier)
        return lead + self.spellings[part].go + _action(f'$last = "{part}"')

    def _leads_to(self, part: Part, is_latest: bool) -> dict[Part, str]:
        """The text that leads to a part from each other part, on one side of the last question."""

        def on_side(side: bool) -> dict[Part, str]:
            leads = self.leads.items()
            return {lead.previous: text for lead, text in leads if lead.part == part and lead.is_latest == side}

        # Where no sample has a pair of parts on this side, the other side's text stands in.
        return on_side(not is_latest) | on_side(is_latest)

    def _cue(self) -> str:
        """What follows the last message."""

        def cue(thinks: bool) -> str:
            cues = {last_part: text for (is_on, last_part), text in self.cues.items() if is_on == thinks}
            return _by_last_part(cues)

        return _either(".Think", cue(self.thinks), cue(thinks=False))


def _samples_for(setting: Setting) -> list[str]:
    chosen = list(_PLAIN)
    if setting.has_tools:
        for sample in _TOOL_USE:
            chosen += [sample, f"{sample}AQ"]
        chosen.append("QCRQ")
    return [sample for sample in chosen if setting.thinks or Part.THOUGHT not in sample]


def _action(code: str) -> str:
    return "{{ " + code + " }}"


def _range(over: str, body: str) -> str:
    return _action(f"range {over}") + body + _action("end")


def _if(condition: str, body: str) -> str:
    return _choice([(condition, body)])


def _either(condition: str, body: str, otherwise: str) -> str:
    """An if and its else, or no branch at all if both are the same."""
    return body if body == otherwise else _choice([(condition, body)], otherwise)


def _by_last_part(texts: dict[Part, str]) -> str:
    """Write the text that belongs after the part that was written last."""
    return _choice([(f'eq $last "{part}"', _literal(text)) for part, text in sorted(texts.items()) if text])


def _choice(branches: list[tuple[str, str]], otherwise: str = "") -> str:
    """A chain of if and else if, from each branch's condition and body."""
    if not branches:
        return otherwise
    chain = ""
    for condition, body in branches:
        keyword = "else if" if chain else "if"
        chain += _action(f"{keyword} {condition}") + body
    if otherwise:
        chain += _action("else") + otherwise
    return chain + _action("end")


def _literal(text: str) -> str:
    """Write a text, with the request's own values in place of the stand-ins.

    It becomes a Go string, where no brace begins an action and no quotation mark ends the Modelfile's text.
    """
    quoted = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    for stand_in, field in ((samples.SYSTEM, "$.System"), (samples.TOOL_NAME, ".ToolName")):
        quoted = quoted.replace(stand_in, '" }}' + _action(field) + '{{ "')  # The string ends, and begins again.
    return _action(quoted).replace('{{ "" }}', "")
