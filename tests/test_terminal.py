"""The scripts in a real terminal: a pseudo-terminal, read by an emulator."""

import os
import re
import signal
import sys
from types import SimpleNamespace

import pexpect
import pyte
import tiny

from nibbletune.io import bars


class Terminal:
    def __init__(self, script, **options):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        arguments = [str(tiny.ROOT / script), *tiny.as_flags(options)]
        self.child = pexpect.spawn(
            sys.executable,
            arguments,
            env=environment,
            dimensions=(200, 160),
            encoding="utf-8",
            timeout=200,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
        )
        self.written = ""

    def wait_for(self, pattern):
        self.child.expect(pattern)
        self.written += self.child.before + (self.child.after if pattern != pexpect.EOF else "")

    def screen_at_the_end(self):
        self.wait_for(pexpect.EOF)
        assert self.child.wait() == 0, self.written
        pyte.Stream(screen := pyte.Screen(160, 200)).feed(self.written)
        return "\n".join(line.rstrip() for line in screen.display)


def test_the_time_left_is_not_guessed_from_the_first_answer_of_a_batch(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(bars, "time", clock)
    with bars.counting("Answering", total=48, at_once=16) as count:
        for seconds in [20] * 16 + [34]:
            clock.monotonic = lambda now=seconds: now
            count(1)
    assert capsys.readouterr().err == "Answering: 1 of 48\nAnswering: 17 of 48, 0:01:02 left\n"


def test_each_long_phase_has_a_labelled_bar_that_leaves_no_trace(run):
    options = {"base_model": run.model, "data_path": tiny.write_rows("own.jsonl", tiny.sums(23)), "max_steps": 4}
    terminal = Terminal("finetune.py", **options, val_metrics="exact_match")
    screen = terminal.screen_at_the_end()
    for label in (
        "Tokenizing",
        "Loading the weights",
        "Checking the fast",
        "Training",
        "Evaluating",
        "Answering",
        "Saving",
    ):
        assert label in terminal.written and label not in screen
    # A bar is drawn over the last one after a carriage return, with no line feed between them.
    finished_bars = [line for line in terminal.written.splitlines() if re.search("Training.*4/4", line)]
    assert finished_bars and not any(" left" in bar for bar in finished_bars)
    assert "step 4/4  held-out loss" in screen


def test_the_chat_has_editing_history_and_paste_and_ctrl_c_stops_only_the_answer(run):
    run.finetune(
        data_path=tiny.write_rows(
            "data.jsonl", [{"question": "one\ntwo", "answer": "Both."}, {"question": "go", "answer": "on " * 90}]
        ),
        max_steps=60,
        learning_rate=5e-3,
        target_max_len=80,
    )
    terminal = Terminal("generate.py", lora_weights="run", max_new_tokens=4000)
    ready = re.escape("\x1b[?2004h")  # The prompt turns bracketed paste on.
    for keys, reaction in [
        ("o\x01g\r", "on on on"),  # Ctrl-A goes to the start of the line.
        ("\x03", "Stopped"),
        ("\x1b[200~one\rtwo\x1b[201~\r", r"Both\."),
        ("/reset\r", "reset"),
        ("\x1b[A\x1b[A\r", r"Both\."),
        ("typed in vain\x03", "vain"),
        ("\x04", ""),
    ]:
        if keys != "\x03":
            terminal.wait_for(ready)
        terminal.child.send(keys)
        terminal.wait_for(reaction)
    assert terminal.screen_at_the_end().count("Both.") == 2
