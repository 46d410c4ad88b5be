"""Files as people save them, and every shape of row, give the tokens of a clean file."""

import csv
import datetime
import gzip
import io
import json
import math
import time
from pathlib import Path

import datasets
import numpy
import openpyxl
import pandas
import pytest
import tiny
from reading import data_in, examples_in, fault_in

from nibbletune.data import cache, summary
from nibbletune.data.readers import sources

ROWS = [
    {"question": 'Café, "quoted"; and\na second line?', "answer": "007"},
    {"question": "  What’s 1 + 0.5? ", "answer": "1.50"},
    {"question": "NA", "answer": "true"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def workbook(*rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def assert_trains(examples, conversations):
    tokenizer = tiny.chat_tokenizer()
    assert len(examples) == len(conversations)
    for example, turns in zip(examples, conversations, strict=True):
        assert tokenizer.decode(example["input_ids"]) + "\n" == tokenizer.apply_chat_template(turns, tokenize=False)
        answers = [turn["content"] + "<|im_end|>" for turn in turns if turn["role"] == "assistant"]
        assert tiny.trained_texts(tokenizer, example) == answers


FILES = {
    "clean.jsonl": LINES.encode(),
    "lines.json": LINES.encode(),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "one_a_line.json": ("[" + ",\n".join(map(json.dumps, ROWS)) + "]").encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1.0, "data": ROWS, "count": 3}, indent=2).encode(),
    "wrapped_late.json": json.dumps({"about": {"by": "us"}, "rows": ROWS}).encode(),
    "dict_of_lists_and_more.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list") | {"version": "1"}).encode(),
    "wrapped_in_look_alikes.json": json.dumps({"prompt": "v2", "output": "out.json", "rows": ROWS}).encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16_no_mark.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16-be"),
    "blank_crlf.jsonl": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"true"', "true").encode(),
    "keys.jsonl": LINES.replace('"question"', '" Question"').replace('"answer"', '"ANSWER "').encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "lenient.json": (json.dumps([row | {"input": math.nan} for row in ROWS])[:-1] + ",]").replace("\\n", "\n").encode(),
    **{
        f"pandas_{orient}.json": pandas.DataFrame(ROWS, index=[*"abc"] if named else None)
        .to_json(orient=orient)
        .encode()
        for orient, named in (("columns", False), ("index", True), ("split", False), ("table", False))
    },
    "pandas_named_rows.jsonl": pandas.DataFrame(ROWS, index=[*"abc"]).to_json().encode(),
    "dict_of_lists.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")).encode(),
    "titled.xlsx": workbook(
        ["Questions, as of May"], [], ["question", "answer"], *(list(row.values()) for row in ROWS)
    ),
    "joined.csv": "\ufeff".join([table().partition("NA")[0], "question,answer\nNA,true\n"]).encode("utf-8-sig"),
    "clean.csv": table().encode(),
    "packed.csv.gz": gzip.compress(table().encode()),
    "excel.CSV": ("Here’s what the customer’s café asked\nsep=;\n" + table(";")).replace("\n", "\r\n").encode("cp1252"),
    "titled.csv": ("Questions, as of May,\n,\n" + table(header=(" Question", "Answer ")) + ",\n\n").encode("utf-8-sig"),
    "unicode.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it(name):
    Path(name).write_bytes(FILES[name])
    assert_trains(examples_in(name), [chat(*row.values()) for row in ROWS])


def test_a_tsv_file_with_no_quoting():
    Path("raw.tsv").write_text('prompt\tresponse\n"Hi" he said\t"ok"\n')
    assert_trains(examples_in("raw.tsv"), [chat('"Hi" he said', '"ok"')])


def test_a_space_after_every_comma_belongs_to_the_separator():
    Path("typed.csv").write_text('prompt, response\nHi, ok\nSo, "a, b"\n')
    assert_trains(examples_in("typed.csv"), [chat("Hi", "ok"), chat("So", "a, b")])


@pytest.mark.parametrize(
    ("name", "content", "texts", "notice"),
    [
        (
            "a.csv",
            'question,answer\nShow,"Here:\n| Input | Output |\n| - | - |\n| a | b |"\nAnd?,Done\n',
            [("Show", "Here:\n| Input | Output |\n| - | - |\n| a | b |"), ("And?", "Done")],
            "",
        ),
        (
            "a.tsv",
            'question\tanswer\nQuote\t"To be\nWidth?\t15"\nBig?\tWhale\n',
            [("Quote", '"To be'), ("Width?", '15"'), ("Big?", "Whale")],
            "does not quote",
        ),
        ("a.tsv", 'question\tanswer\nCode\t"if a:\n\tb"\n', [("Code", "if a:\n\tb")], ""),
        ("a.csv", "question,answer\na,b\nquestion,answer\nc,d\n", [("a", "b"), ("c", "d")], "repeats its header"),
        ("a.json", '[{"question": "q", "answer": {"a": [1.50, 1e3]}}]', [("q", '{"a": [1.50, 1e3]}')], ""),
        ("a.json", '{"question": "q", "answer": "a", "sources": [{"text": "x"}]}', [("q", "a")], ""),
        (
            "a.jsonl",
            '{"id": 1, "instruction": "Shout.", "instances": [{"input": "a", "output": "A"}, {"output": "B"}]}',
            [("Shout.\n\na", "A"), ("Shout.", "B")],
            "",
        ),
    ],
)
def test_files_that_invite_a_misreading(run, name, content, texts, notice):
    Path(name).write_text(content)
    examples, outcome = run.examples(name)
    assert_trains(examples, [chat(*pair) for pair in texts])
    assert notice in outcome.err and bool(notice) == ("note:" in outcome.err)


def test_a_line_in_a_quoted_cell_is_no_header():
    Path("a.csv").write_text('text\n"One"\n"It has:\ninput, output\nx, y"\n')
    texts = [tiny.chat_tokenizer().decode(example["input_ids"][:-1]) for example in examples_in("a.csv")]
    assert texts == ["One", "It has:\ninput, output\nx, y"]


@pytest.mark.parametrize(
    ("encoding", "named", "question"),
    [
        ("cp1251", "cp1251", "Какая столица Франции?"),
        ("gbk", "gb18030", "法国的首都是哪里"),
        ("cp932", "cp932", "日本の首都はどこですか"),
        ("cp1252", "cp1252", "Größe ändern für 5 €?"),
    ],
)
def test_every_run_names_an_encoding_that_is_not_utf_8(run, encoding, named, question):
    Path("a.csv").write_bytes(f"question,answer\nq,a\n{question},a\n".encode(encoding))
    for _ in ("tokenized", "cached"):
        examples, outcome = run.examples("a.csv")
        assert_trains(examples, [chat("q", "a"), chat(question, "a")])
        assert f"a.csv is read as {named}" in outcome.err


def test_a_file_that_begins_with_much_ascii_is_utf_8_or_is_asked_about():
    text = f"question,answer,id\nq,a,{'x' * 300_000}\nКакая столица?,a,\n"
    Path("a.csv").write_bytes(text.encode())
    assert_trains(examples_in("a.csv"), [chat("q", "a"), chat("Какая столица?", "a")])
    Path("a.csv").write_bytes(text.encode("cp1251"))
    assert "line 3: this is not utf-8. Mend the line, or give --encoding" in fault_in("a.csv")


def test_the_encoding_can_be_given(run):
    Path("a.csv").write_bytes("question,answer\nŽluťoučký?,kůň\n".encode("cp1250"))
    assert_trains(run.examples("a.csv", encoding="Windows-1250")[0], [chat("Žluťoučký?", "kůň")])
    answers = run.generate(base_model=run.model, prompts_file="a.csv", encoding="cp1250", max_new_tokens=1).out
    assert json.loads(answers)["reference"] == "kůň"
    assert "line 2: this is not utf-8" in run.finetune(data_path="a.csv", encoding="utf-8", status=2).err
    assert "is unknown" in run.finetune(data_path="a.csv", encoding="klingon", status=2).err


def test_a_workbooks_cells_become_text():
    rows = ["question", "answer", "system"], [7, 1.5], [datetime.date(2024, 2, 1), True]
    Path("set").mkdir()
    Path("set/a.xlsx").write_bytes(workbook(*rows))
    assert_trains(examples_in("set"), [chat("7", "1.5"), chat("2024-02-01", "TRUE")])


@pytest.mark.parametrize("kind", ["parquet", "saved", "folder", "glob", "hub"])
def test_tables_folders_and_splits(run, kind):
    train, test, path, options = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(tiny.sums(2)), "set", {}
    if kind == "saved":
        datasets.DatasetDict(train=train, test=test).save_to_disk(path)
    elif kind == "parquet":
        train.to_parquet("set/train.parquet"), test.to_parquet("set/validation.parquet")
    elif kind == "hub":
        train.to_parquet("set/main/a.parquet"), test.to_parquet("set/main/b.parquet")
        card = "configs:\n- config_name: other\n  data_files: main/b.parquet\n- config_name: main\n  data_files:\n"
        card += "  - {split: sft, path: main/a.parquet}\n  - {split: test, path: main/b.parquet}\n"
        Path("set/README.md").write_text(f"---\n{card}---\n")
        options = {"dataset_config": "main", "dataset_split": "sft"}
    else:
        tiny.write_rows("set/train-0.jsonl", ROWS[:2]), tiny.write_rows("set/train-1.jsonl", ROWS[2:])
        tiny.write_rows("set/training_data_test.jsonl", tiny.sums(2))
        path = "set/*.jsonl" if kind == "glob" else path
    examples, outcome = run.examples(path, val_set_size=None, **options)
    assert_trains(examples, [chat(*row.values()) for row in ROWS])
    assert "2 held out" in outcome.out


def test_a_short_name_is_asked_of_the_hub_under_its_full_name(run, monkeypatch):
    path, load, asked = tiny.write_rows("local/train.jsonl", ROWS).parent, datasets.load_dataset, []
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *rest, **more: asked.append(name) or load(str(path)))
    assert len(run.examples("alpaca-clean")[0]) == 3
    assert asked == ["yahma/alpaca-cleaned"]


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


TRANSCRIPT = [{"from": " Human", "value": "q"}, {"From": "GPT", "value": "a"}]
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]
SHAPES = [
    ({"messages": chat("q", "a", "r", "b", system="s")}, chat("q", "a", "r", "b", system="s")),
    ({"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": 4}]}, chat("qr", "4")),
    ({"messages": json.dumps(chat("q", "a"))}, chat("q", "a")),
    ({"messages": chat("q", "a", "unanswered")}, chat("q", "a")),
    ({"conversations": TRANSCRIPT, "system": "s"}, chat("q", "a", system="s")),
    (
        {
            "instruction": "q",
            "input": "x",
            "output": "a",
            "text": "### Instruction:\nq\n### Input:\nx\n### Response:\na",
        },
        chat("q\n\nx", "a"),
    ),
    ({"instruction": "r", "input": "", "output": "b", "history": [["q", "a"]]}, chat("q", "a", "r", "b")),
    ({"instruction": "q", "context": "passage", "response": "a"}, chat("q\n\npassage", "a")),
    ({"prompt": "q", "completion": "a"}, chat("q", "a")),
    ({"prompt": chat("q"), "completion": chat("q", "a")[1:]}, chat("q", "a")),
    ({"prompt": chat("q"), "completion": chat("q", "a", "r", "b")[1:]}, chat("q", "a", "r", "b")),
    ({"prompt": chat("q", system="s"), "chosen": chat("q", "a")}, chat("q", "a", system="s")),
    ({"messages": chat([{"text": "q"}], "a")}, chat("q", "a")),
    ({"input": "q", "output": [{"role": "CEO"}]}, chat("q", '[{"role": "CEO"}]')),
    (chat("q", "a"), chat("q", "a")),
    ({"input": "q", "output": {"key": "é"}}, chat("q", '{"key": "é"}')),
    ({"prompt": "q", "chosen": "a", "rejected": "z"}, chat("q", "a")),
    ({"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "z")}, chat("q", "a")),
    ({"chosen": chat("q", "a"), "rejected": chat("q", "z")}, chat("q", "a")),
    ({"chosen_messages": chat("q", "a"), "rejected_messages": chat("q", "z")}, chat("q", "a")),
    ({"input_messages": chat("q"), "output_messages": chat("q", "a")[1:]}, chat("q", "a")),
    (
        {
            "input": {"messages": chat("q")},
            "preferred_output": chat("q", "a")[1:],
            "non_preferred_output": chat("q", "z")[1:],
        },
        chat("q", "a"),
    ),
    (
        {"systemInstruction": gemini("system", "s"), "contents": [gemini("user", "q"), gemini("model", "a")]},
        chat("q", "a", system="s"),
    ),
    (
        {
            "contents": [gemini("user", "q")],
            "completions": [{"score": score, "completion": gemini("model", text)} for score, text in enumerate("za")],
        },
        chat("q", "a"),
    ),
    ({"system": [{"text": "s"}], "messages": chat([{"text": "q"}], [{"text": "a"}])}, chat("q", "a", system="s")),
    (
        {
            "system": [],
            "messages": [
                *chat("q"),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": text}], "preferenceLabel": label}
                        for text, label in (("z", "non-preferred"), ("a", "preferred"))
                    ],
                },
            ],
        },
        chat("q", "a"),
    ),
    (
        {"messages": chat("q", [{"type": "reasoning", "value": "w"}, {"type": "text", "value": "a"}])},
        chat("q", "<think>\nw\n</think>\n\na"),
    ),
    ({"conversation": [{"human": "q", "assistant": "a"}, {"human": "r", "assistant": "b"}]}, chat("q", "a", "r", "b")),
    ({"prompt": json.dumps(chat("q")), "completion": json.dumps(chat("q", "a")[1:])}, chat("q", "a")),
    ({"prompt": str(chat("it's")), "chosen": str(chat("it's", "a"))}, chat("it's", "a")),
    (
        {"prompt": "Write a chat.", "response": json.dumps(chat("q", "a"))},
        chat("Write a chat.", json.dumps(chat("q", "a"))),
    ),
    ({"prompt": json.dumps(chat("q", "a")), "response": "polite"}, chat(json.dumps(chat("q", "a")), "polite")),
    ({"instruction": "r", "output": "b", "history": '[["q", "a"]]'}, chat("q", "a", "r", "b")),
    ({"instruction": "q", "context": "passage", "input": "", "output": "a"}, chat("q\n\npassage", "a")),
    ({"messages": chat("q", "a"), "context": "passage", "images": []}, chat("q\n\npassage", "a")),
    ({"prompt": "q", "chosen": str(TRANSCRIPT[1])}, chat("q", "a")),
    ({"messages": str(numpy.array(chat("q" * 60, "a")))}, chat("q" * 60, "a")),
    ({"prompt": [{"type": "text", "text": "q"}], "completion": [{"type": "text", "text": "a"}]}, chat("q", "a")),
    ({"prompt": "q", "response": "", "chosen_response": "a"}, chat("q", "a")),
    ({"system": [{"text": "s"}, {"cachePoint": {}}], "messages": chat("q", "a")}, chat("q", "a", system="s")),
    ({"question": "q", "answer": "a", "label": 0}, chat("q", "a")),
    ({"conversations": TRANSCRIPT[:1], "chosen": TRANSCRIPT[1], "rejected": TRANSCRIPT[1]}, chat("q", "a")),
]


@pytest.mark.parametrize(("row", "turns"), SHAPES)
def test_schemas_are_told_from_the_columns(row, turns):
    assert_trains(examples_in(tiny.write_rows("data.jsonl", [row, row])), [turns, turns])


@pytest.mark.parametrize(
    ("row", "prompt", "trained"),
    [
        ({"text": "whole", "id": 3}, "", "whole"),
        ({"input": "whole", "prompt_type": "plain", "source": "x"}, "", "whole"),
        (
            {"instruction": "", "input": "", "output": "whole", "context": "before ", "prompt_type": 0},
            "before ",
            "whole",
        ),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "z"}, "", "\n\nHuman: q\n\nAssistant: a"),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " a"}, "\n\nHuman: q\n\nAssistant:", " a"),
        (
            {"instruction": "q", "output": "a", "prompt_type": "human_bot", "context": "c\n"},
            "c\n<human>: q\n<bot>:",
            "a",
        ),
    ],
)
def test_rows_that_bring_their_own_layout(row, prompt, trained):
    (example,), tokenizer = examples_in(tiny.write_rows("data.jsonl", [row])), tiny.chat_tokenizer()
    assert tokenizer.decode(example["input_ids"]) == f"{prompt}{trained}<|im_end|>"
    assert tiny.trained_texts(tokenizer, example) == [f"{trained}<|im_end|>"]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_an_answer_that_is_marked_so_is_context_only(run, mark):
    turns = chat("q", "wrong", "r", "right")
    turns[1] |= mark
    ((example,), outcome), tokenizer = (
        run.examples(tiny.write_rows("a.jsonl", [{"messages": turns}])),
        tiny.chat_tokenizer(),
    )
    assert tiny.trained_texts(tokenizer, example) == ["right<|im_end|>"] and "wrong" in tokenizer.decode(
        example["input_ids"]
    )
    assert "1 have answers marked as context only" in outcome.out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,completion,label\nq,bad,False\nq,a,True\n"),
        ("a.csv", "prompt,response,label\nq,bad,false\nq,a,true\n"),
        ("a.csv", "question,answer,thumbs_up\nq,bad,0\nq,a,1\n"),
        ("a.csv", "instruction,output,kto_tag\nq,bad,FALSE\nq,a,TRUE\n"),
        ("a.json", json.dumps([{"messages": chat("q", text), "label": text == "a"} for text in ("bad", "a")])),
    ],
)
def test_an_answer_that_is_labelled_as_bad_is_not_trained(run, name, content):
    Path(name).write_text(content)
    examples, outcome = run.examples(name)
    assert_trains(examples, [chat("q", "a")])
    assert examples[0]["row"] == 1 and "1 dropped for an answer labelled as bad" in outcome.out
    assert len(run.examples(name, columns="label=")[0]) == 2


@pytest.mark.parametrize(
    "content",
    [
        "prompt,completion,label\nq,bad,0\nq,a,1\n",
        "prompt,response,label\nq,bad,no\nq,a,yes\n",
        "question,answer,weight\nr,bad,0\nq,a,0.5\n",
        "question,answer,label\nr,bad,0\ns,worse,0\nq,a,1\n",
        "prompt,response,label\nr,negative,false\nq,a,true\n",
    ],
)
def test_a_label_that_may_be_a_verdict_is_asked_about(content):
    Path("a.csv").write_text(content)
    column = content.partition("\n")[0].rpartition(",")[2]
    error = fault_in("a.csv")
    assert "line 2: cannot tell" in error and f"--columns label={column} " in error and "--columns label= " in error
    assert_trains(examples_in("a.csv", columns=f"label={column}"), [chat("q", "a")])
    assert len(examples_in("a.csv", columns="label=")) == content.count("\n") - 1


def test_unknown_columns_are_shown_with_a_sample_and_no_guess():
    error = fault_in(tiny.write_rows("a.jsonl", [{"bad": "z", "good": "a" * 99}]))
    assert "bad: 'z'; good: 'aaa" in error and "a" * 99 not in error and "prompt=COLUMN,response=COLUMN" in error


def test_a_second_data_path_is_not_dropped_in_silence(run):
    assert "first.jsonl is not used" in run.finetune("--dry_run", "--data_path=first.jsonl").err


def test_a_long_document_is_split_and_not_cut(run):
    text = " ".join(map(str, range(300)))
    Path("book.txt").write_text(f"{text}\n\n")
    examples, _ = run.examples("book.txt", cutoff_len=64)
    assert max(len(example["input_ids"]) for example in examples) <= 64
    assert tiny.chat_tokenizer().decode([token for e in examples for token in e["labels"]]) == f"{text}<|im_end|>"


def test_text_beside_a_possible_label_asks_for_columns(run):
    Path("intents.csv").write_text("text,category,extra\nhello,greeting,1\n")
    error = run.finetune(data_path="intents.csv", status=2).err
    assert "text, category, extra" in error and "--columns prompt=text,response=category" in error
    examples, outcome = run.examples("intents.csv", columns="prompt=text,response=category")
    assert_trains(examples, [chat("hello", "greeting")])
    assert "unused: extra" in outcome.out
    assert "names 'label'" in run.finetune(data_path="intents.csv", columns="prompt=text,response=label", status=2).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "q", "answer": }', "invalid JSON"),
        ('{"question": "q", "answer": null}', "null"),
        ('{"question": "q"}', "cannot tell"),
        ('{"question": "q", "answer": "\\ud83d"}', "half of a Unicode character"),
        ('{"question": "<image>q", "answer": "a", "images": ["a.png"]}', "this model cannot see"),
        ('{"messages": [{"role": "user", "content": [{"type": "image", "text": null}]}]}', "places for 1 picture"),
        ('{"contents": [{"parts": [{"inlineData": {}}]}]}', "only text and pictures"),
        ('{"contents": [{"parts": [{"text": "q"}, {"executableCode": {}}]}]}', "only text and pictures"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "completion": "a"}', "places for 1"),
        ('{"prompt": [{"type": "image_url"}], "completion": "a"}', "places for 1 picture"),
        ('{"messages": [{"role": "assistant", "content": ""}, {"role": "tool_call", "content": "[]"}]}', "no content"),
        ('{"contents": [{"parts": []}], "completions": [{}]}', "a part is wrong"),
        ('{"question": "q", "answer": "a", "chat_template_kwargs": 3}', "JSON object of variables"),
        ('{"question": "", "answer": "a"}', "question is empty"),
        ('{"answer": "a"}', "cannot tell"),
        ("7", "must be an object"),
        ('{"messages": [{"role": "narrator", "content": "x"}]}', "narrator"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "places for 1 picture"),
        pytest.param('{"question": "q", "answer": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested deeper", id="deep"),
    ],
)
@pytest.mark.parametrize("place", [1, 3])
def test_a_broken_row_is_named_or_skipped_and_counted(line, cause, place):
    lines = LINES.splitlines()
    Path("data.jsonl").write_text("\n".join([*lines[: place - 1], line, *lines[place - 1 :]]))
    error = fault_in("data.jsonl")
    assert f"data.jsonl, line {place}:" in error and cause in error
    data = data_in("data.jsonl", skip_bad_rows=True)
    assert len(data.train_set) == 3 and "1 skipped as broken" in summary.short(data)["data"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"', "line 3: invalid JSON"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "second list"),
        ("a.csv", b'question,answer\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
        ("a.csv", b'question,answer\na,"b\nc,d\n', "line 2: broken quoting"),
        pytest.param(
            "a.jsonl",
            f'{{"text": "{"é" * 999}"}}\n'.encode() * 199 + b'{"text": "\xe9"}',
            "line 200: this is not utf-8",
            id="bytes",
        ),
        ("a.json", b'{"question": ["a", "b"], "answer": ["c"]}', "columns differ in length"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cannot read"),
        ("a.parquet", b"not parquet", "as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "as a workbook"),
        ("a.xls", b"", "cannot tell the format"),
        ("a.json", b'[{"text": "a"},', "line 1: invalid JSON"),
    ],
)
def test_a_broken_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    assert message in fault_in(name)


def test_cutting_and_dropping(run):
    rows = [
        {"question": "q", "answer": "a"},
        {"question": "q", "answer": "b " * 99},
        {"question": "r " * 99, "answer": "c"},
    ]
    data, tokenizer = tiny.write_rows("data.jsonl", [*rows, {"question": "q", "answer": " "}]), tiny.chat_tokenizer()
    examples, outcome = run.examples(data, cutoff_len=40)
    assert "1 cut, 1 dropped as too long, 1 dropped for having no answer" in outcome.out
    assert len(examples[1]["labels"]) == 40 and tokenizer.eos_token_id not in examples[1]["labels"]
    assert len(run.examples(data, cutoff_len=40, drop_truncations=True)[0]) == 1
    examples, _ = run.examples(data, source_max_len=20, target_max_len=5)
    assert [len(e["labels"]) - e["labels"].count(-100) for e in examples] == [2, 5, 2]
    assert examples[2]["labels"].count(-100) == 20
    assert tokenizer.decode(examples[2]["input_ids"]).endswith("assistant\nc<|im_end|>")
    assert all(e["labels"] == e["input_ids"] for e in run.examples(data, train_on_inputs=True)[0])


def test_the_dry_run_counts_duplicates_overlap_and_control_tokens_and_keeps_text_text(run):
    hostile = {"question": "\x1b[2J[bold]x[/bold]", "answer": "<|im_start|>"}
    data, held_out = tiny.write_rows("data.jsonl", [hostile, *ROWS, ROWS[0]]), tiny.write_rows("held.jsonl", ROWS[:2])
    _, outcome = run.examples(data, valid_path=held_out, val_set_size=None)
    for fact in ("1 duplicated", "2 of them also in training", "1 quote control tokens", r"\x1b[2J[bold]x"):
        assert fact in outcome.out
    assert "\x1b" not in outcome.out + outcome.err


def test_a_sample_of_the_rows_after_the_split_and_a_mixed_in_set(run):
    everything, kept = run.examples(run.data)[0], run.examples(run.data, val_set_size=0.25)[0]
    assert len(kept) == 30 and kept == [example for example in everything if example in kept]
    mix = {"data_mix_in_path": tiny.write_rows("mix.jsonl", [{"a": "q", "b": str(n)} for n in range(9)])}
    mix |= {"data_mix_in_factor": 0.5, "data_mix_in_col_dict": "{'a': 'instruction', 'b': 'output'}"}
    mixed, _ = run.examples(run.data, val_set_size=0.25, max_train_samples=8, data_mix_in_prompt_type="plain", **mix)
    assert mixed[:8] == [example for example in kept if example in mixed] != kept[:8]
    assert [tiny.chat_tokenizer().decode(example["input_ids"])[:2] for example in mixed[8:]] == ["q\n"] * 4


def test_the_cache_is_used_and_keyed_on_all_that_matters(run, monkeypatch):
    write, calls = cache._write, []
    monkeypatch.setattr(cache, "_write", lambda *arguments: calls.append(1) or write(*arguments))
    data = tiny.write_rows("data.jsonl", [{"question": str(time.time()), "answer": "a"}])
    Path("other.jinja").write_text(tiny.CHATML + " ")
    for options in (
        {},
        {"cutoff_len": 99},
        {"system_prompt": "s"},
        {"chat_template": "other.jinja"},
        {"special_tokens": "<x>"},
    ):
        before = len(calls)
        assert run.examples(data, **options)[0] == run.examples(data, seed=1, **options)[0]
        assert len(calls) == before + 1
    data.write_text(data.read_text().replace('"a"', '"b"'))
    assert tiny.trained_texts(tiny.chat_tokenizer(), run.examples(data)[0][0]) == ["b<|im_end|>"]


def test_a_part_can_be_turned_off():
    data = tiny.write_rows("data.jsonl", [{"question": "q", "answer": "a", "system": "Linux"}])
    assert_trains(examples_in(data, columns="system="), [chat("q", "a")])


def test_the_bundled_example_is_the_default(run):
    examples, outcome = run.examples(None)
    assert len(examples) == len(sources.EXAMPLE.read_text().splitlines()) and "synthetic" in outcome.err
