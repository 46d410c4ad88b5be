"""Rows' own losses, scores of tool calls, and what the report says of them."""

import errno
import html
import json
import re
from pathlib import Path

import pytest
import tiny
from answering import dictate
from chat_templates import NAMES, tokenizer_for
from peft import PeftModel

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.data.origin import Origin
from nibbletune.report import findings
from nibbletune.runs.record import PromptFormat
from nibbletune.runs.state import TrainState
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.scores import Answer, Case
from nibbletune.scoring.tool_calls import ToolCalls


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_planted_wrong_label_comes_out_on_top(run):
    rows = [{"question": f"{animal} {n}", "answer": animal} for n in range(20) for animal in ("fox", "dogs")]
    rows[13]["answer"] = "fox"
    Path("data.jsonl").write_text("\n" + "".join(json.dumps(row) + "\n" for row in rows))
    run.finetune(data_path="data.jsonl", max_steps=30, learning_rate=3e-3, batch_size=8, **tiny.FLOAT32)
    run.finetune_as_typed("--do_train=False", "--lora_weights=run", "--data_path=data.jsonl", "--score_rows=rows.jsonl")
    scored = lines("rows.jsonl")
    assert (scored[0]["row"], scored[0]["place"], len(scored)) == (13, "data.jsonl, line 15", 40)
    examples, model = run.examples("data.jsonl")[0], PeftModel.from_pretrained(tiny.rounded_to_nf4(run.model), "run")
    expected = [tiny.stock_loss(model, [examples[line["row"]]]).item() for line in scored]
    assert [line["loss"] for line in scored] == pytest.approx(expected, abs=1e-3) == sorted(expected, reverse=True)
    assert "would overwrite" in run.finetune("--overwrite_output_dir", score_rows="data.jsonl", status=2).err
    numbered = tiny.write_rows("numbered.jsonl", [{"row": 1} | row for row in rows])
    assert "would overwrite" in run.finetune(output_dir="other", data_path=numbered, score_rows=numbered, status=2).err


def test_row_scores_that_cannot_be_written_do_not_hide_the_results(run, monkeypatch):
    def deny(path, *arguments):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr("nibbletune.evaluate.row_scores.write_row_scores", deny)
    outcome = run.finetune(score_rows="rows.jsonl", val_set_size=2, status=2)
    assert "held-out loss" in outcome.out and "cannot use rows.jsonl" in outcome.err
    assert tiny.read_json("run/run.json")["status"] == "finished"


def test_rows_are_scored_by_the_adapter_that_the_run_ends_with(run, monkeypatch):
    monkeypatch.setattr(
        TrainState, "best", lambda state, ranking: next((line for line in state.evaluations if line["step"] == 1), None)
    )
    data = tiny.write_rows("pairs.jsonl", tiny.pairs(12))
    run.finetune(
        "--load_best_model_at_end",
        data_path=data,
        objective="dpo",
        val_set_size=4,
        eval_steps=1,
        score_rows="rows.jsonl",
    )
    first, last = (tiny.metrics(key="eval_loss")[step]["eval_loss"] for step in (1, 3))
    assert sum(line["loss"] for line in lines("rows.jsonl")) / 4 == pytest.approx(first) != last
    assert lines("rows.jsonl")[0]["place"] in Path("run/report.html").read_text()


def call(name="forecast", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("name", [name for name in NAMES if not re.search(r"training|_v\d", name)])
def test_calls_are_read_in_each_templates_own_layout(name):
    chat = ChatFormat(tokenizer_for(name), PromptFormat())
    written = Detokenizer(chat, chat.stop_ids()).last_answer
    metric, row = ToolCalls(written), tiny.tool_row()

    def marks(answer, reference):
        return tuple(score.value for score in reversed(metric([Answer(Case(Origin(0, "", ""), reference), answer)])))

    def text(*calls, content=""):
        answer = {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {})
        return written(Conversation([row["messages"][0], answer], row["tools"]))

    right = text(call(city="Oslo", days=2))
    answers = {
        right: (1, 1, 1),
        text(call(days=2, city="Oslo")): (1, 1, 1),
        text(call(city="Bergen", days=2)): (1, 1, 0),
        text(call()): (1, 1, 0),
        text(call("other", city="Oslo", days=2)): (1, 0, 0),
        right[: right.index("Oslo")]: (0, 0, 0),
        text(content="It will rain."): (0, 0, 0),
    }
    assert {answer: marks(answer, right) for answer in answers} == answers
    for wanted, made in (
        ({"days": [1, 2, 3, 4]}, {"days": [1, 3, 2, 4]}),
        ({"city": "p,q,r", "land": "s,t,u"}, {"city": "p,t,r", "land": "s,q,u"}),
        ({"city": "<b>, c"}, {"city": "<b, c"}),
    ):
        assert marks(text(call(**made)), text(call(**wanted))) == (1, 1, 0)


def test_tool_calls_are_scored_wherever_they_stand(run, monkeypatch):
    right = '<tool_call>\n{"name": "forecast", "arguments": {"days":2, "city": "Oslo"}}\n</tool_call>'
    answers = [right, right.replace("}}", "}"), right.replace("2", "3"), right + right]
    dictate(monkeypatch, lambda number, case: answers[number])
    held_out = tiny.write_rows(
        "held.jsonl", [tiny.tool_row()] * 4 + [tiny.tool_row() | {"messages": tiny.tool_row()["messages"][::3]}]
    )
    options = {"do_train": False, "val_set_size": None, "val_metrics": "tool_calls"}
    run.finetune(**options, valid_path=held_out)
    results = tiny.read_json("run/run.json")["results"]
    assert [results[f"eval_calls_{name}"] for name in ("valid", "right_tool", "right_arguments")] == [0.75, 0.5, 0.25]
    assert "needs a held-out row with a whole call" in run.finetune(**options, status=2).err


def test_exact_match_leaves_out_the_references_that_were_cut(run, monkeypatch):
    rows = [{"question": "Hi", "answer": "So."}, {"question": "Hi", "answer": "So." * 40}]
    dictate(monkeypatch, lambda number, case: "So.")
    options = {"do_train": False, "val_set_size": None, "val_metrics": "exact_match", "cutoff_len": 24}
    outcome = run.finetune(**options, valid_path=tiny.write_rows("held.jsonl", rows))
    assert "exact match    1.0000" in outcome.out and "leaves out 1 held-out answer" in outcome.err
    assert (
        "every held-out answer is cut"
        in run.finetune(**options, valid_path=tiny.write_rows("held.jsonl", rows[1:]), status=2).err
    )


@pytest.mark.report
def test_the_report_shows_questions_and_whole_steps_and_owns_up_to_leaks(run):
    run.finetune(data_path=tiny.write_rows("data.jsonl", [tiny.tool_row()] * 4), val_set_size=1, max_steps=2)
    page = html.unescape(Path("run/report.html").read_text())
    assert "<td><pre>Weather?</pre>" in page and "Looks ahead" not in page and "also has 1 held-out row" in page
    assert set(re.findall(r'id="xtick_\d+">(?:(?!id="[xy]tick).)*?<text[^>]*>([^<]*)', page, re.DOTALL)) == {
        "0",
        "1",
        "2",
    }


@pytest.mark.parametrize(
    ("losses", "advises"), [((2, 1, 0.5), True), ((2, 0.01, 0.004), False), ((2, 0.003, 0.004), False)]
)
def test_a_task_that_is_learnt_gets_no_advice(losses, advises):
    state = TrainState(0, eval_history=[{"step": step, "eval_loss": loss} for step, loss in enumerate(losses)])
    assert len(findings.good_news(state, "loss")) == 1 and len(findings.warnings(state, [], "loss", 1)) == advises
