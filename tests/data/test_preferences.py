"""Preference rows: their layouts, which tokens are compared, and what becomes of the rows that cannot be."""

import json

import chat_templates
import pytest
import tiny


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def answer(text):
    return [{"role": "assistant", "content": text}]


def compared(run, rows, objective="dpo", tokenizer=None, **options):
    """Each sequence's side and scored texts, and the dry run's output."""
    examples, outcome = run.examples(tiny.write_rows("rows.jsonl", rows), objective=objective, **options)
    tokenizer = tokenizer or tiny.chat_tokenizer()
    return [(own["side"], *tiny.trained_texts(tokenizer, own)) for own in examples], examples, outcome


SHAREGPT = {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "z"}}
SCORED = [{"score": score, "completion": {"parts": [{"text": text}]}} for score, text in ((0, "z"), (1, "a"))]
CANDIDATES = [
    {"content": [{"text": t}], "preferenceLabel": label} for t, label in (("z", "non-preferred"), ("a", "preferred"))
]


def test_every_layout_gives_the_same_pair(run):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "z"},
        {"question": "q", "chosen": "a", "rejected": "z", "label": 0},
        {"prompt": turns("q"), "chosen": answer("a"), "rejected": answer("z")},
        {"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "z"), "messages": turns("q", "a")},
        {"chosen": turns("q", "a"), "rejected": turns("q", "z")},
        {"chosen": str(turns("q", "a")), "rejected": str(turns("q", "z"))},
        {"chosen_messages": turns("q", "a"), "rejected_messages": turns("q", "z")},
        {"instruction": "q", "input": "", "chosen_response": "a", "rejected_response": "z"},
        {"query": "q", "response": "a", "rejected_response": "z"},
        {"messages": turns("q", "a"), "rejected_response": "z"},
        {"messages": turns("q", "a"), "rejected_messages": turns("q", "z")},
        {"messages": turns("q", "a"), "chosen": "a", "rejected": "z"},
        {"prompt": "q", "rejected_response": "", "chosen": "a", "rejected": "z"},
        {"conversations": [{"from": "human", "value": "q"}], **SHAREGPT},
        {"conversations": turns("q"), **{side: json.dumps(turn) for side, turn in SHAREGPT.items()}},
        {"input": {"messages": turns("q")}, "preferred_output": answer("a"), "non_preferred_output": answer("z")},
        {"contents": [{"parts": [{"text": "q"}]}], "completions": SCORED},
        {"messages": [*turns("q"), {"role": "assistant", "candidates": CANDIDATES}]},
    ]
    texts, examples, outcome = compared(run, rows)
    assert texts == [("chosen", "a<|im_end|>"), ("rejected", "z<|im_end|>")] * len(rows)
    assert [own["row"] for own in examples] == sorted([*range(len(rows))] * 2)
    assert len({str(own["input_ids"]) for own in examples}) == 2
    assert f"{len(rows)} pairs" in outcome.out and "--- rejected\n<|im_start|>user" in outcome.out
    named = compared(run, [{"asked": "q", "j": "a", "k": "z"}], columns="prompt=asked,chosen=j,rejected=k")[1]
    assert named == examples[:2]


def test_only_what_follows_the_shared_turns_is_scored(run):
    calling = tiny.tool_row()
    history = turns("Hi", "Hello")
    row = calling | {
        "messages": history + calling["messages"],
        "rejected_messages": history + turns("Weather?", "Dunno."),
    }
    (chosen, rejected), *_ = compared(run, [row])
    assert "forecast" in chosen[1] and chosen[2:] == ("Take a coat.<|im_end|>",)
    assert rejected == ("rejected", "Dunno.<|im_end|>")
    labelled = [{"messages": turns("Hi", "Hello", "q", "z"), "kto_tag": False}]
    labelled += [{"prompt": calling["messages"][:-1], "completion": answer("z"), "label": False}]
    labelled += [{"prompt": "q", "response": "z", "label": False, "rejected_response": None}]
    assert compared(run, labelled, "kto")[0] == [("rejected", "z<|im_end|>")] * 3
    printed = {
        "prompt": "q",
        "chosen": str(turns("Hi", "Hello", "q", "a")),
        "rejected": str(turns("Hi", "Hello", "q", "z")),
    }
    assert compared(run, [printed])[0] == [("chosen", "a<|im_end|>"), ("rejected", "z<|im_end|>")]


def test_a_prompt_of_many_turns_is_cut_once(run):
    rows = [{"prompt": turns(*["Please add the numbers."] * 5), "chosen": "a", "rejected": "z"}]
    (whole, _), (cut, _) = (compared(run, rows, source_max_len=limit)[1] for limit in (None, 30))
    assert cut["input_ids"] == whole["input_ids"][:1] + whole["input_ids"][-31:]


def test_a_side_that_reasons_and_one_that_does_not_have_the_same_prompt(run):
    tokenizer = chat_templates.tokenizer_for("qwen3")
    base, reasoned = tiny.save_model("base", tokenizer=tokenizer), [answer("a")[0] | {"reasoning_content": "Hm."}]
    rows = [{"prompt": turns("Hi", "Hello", "q"), "chosen": answer("b"), "rejected": reasoned}]
    texts, (chosen, rejected), _ = compared(run, rows, tokenizer=tokenizer, base_model=base)
    assert texts == [
        ("chosen", "<think>\n\n</think>\n\nb<|im_end|>"),
        ("rejected", "<think>\nHm.\n</think>\n\na<|im_end|>"),
    ]
    prompt = tokenizer.apply_chat_template(rows[0]["prompt"], add_generation_prompt=True, tokenize=False)
    for example in (chosen, rejected):
        assert tokenizer.decode(example["input_ids"][: example["labels"].count(-100)]) == prompt


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: q\n\nAssistant: b\n\nHuman: r\n\nAssistant:", " It is so", " It is not"),
        ("The sky is", " blue", " black"),
        ("日本の空は", "青い", "黒い"),
    ],
)
def test_two_whole_texts_have_their_common_beginning_as_the_prompt(run, prompt, chosen, rejected):
    texts, examples, _ = compared(run, [{"chosen": prompt + chosen, "rejected": prompt + rejected}])
    assert texts == [("chosen", f"{chosen}<|im_end|>"), ("rejected", f"{rejected}<|im_end|>")]
    assert tiny.chat_tokenizer().decode(examples[0]["input_ids"]).startswith(prompt + chosen)


def test_both_sides_are_cut_at_the_same_place_and_equal_ones_are_counted(run):
    rows = [
        {"prompt": "q" * 50, "chosen": "a" * 99, "rejected": "z" * 70},
        {"prompt": "q" * 50, "chosen": "same", "rejected": "same"},
        {"prompt": "q", "chosen": "a" * 99 + "b", "rejected": "a" * 99 + "c"},
        {"prompt": "q", "chosen": "a", "rejected": ""},
    ]
    _, (chosen, rejected), outcome = compared(run, rows, cutoff_len=40, source_max_len=20)
    assert len(chosen["input_ids"]) == len(rejected["input_ids"]) == 40
    assert chosen["input_ids"][:20] == rejected["input_ids"][:20] and chosen["labels"].count(-100) == 20
    fates = "1 cut, 1 dropped as too long, 1 dropped for having no answer, 1 dropped for having two equal answers"
    assert fates in outcome.out


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        ({"prompt": "q", "response": "a"}, "dpo", "needs a rejected answer"),
        ({"prompt": "q", "completion": "a", "label": True}, "simpo", "are for --objective kto"),
        ({"prompt": "q", "response": "a"}, "kto", "needs a label"),
        ({"prompt": "q", "completion": "a", "label": 3}, "kto", "needs true or false"),
        ({"prompt": "q", "completion": "a", "label": None}, "kto", "needs true or false"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "orpo", "no row has an answer"),
        ({"prompt": "q", "chosen": "a", "rejected": ["y", "z"]}, "dpo", "a list of rejected answers"),
        ({"contents": [{"parts": [{"text": "q"}]}], "completions": [c | {"score": 1} for c in SCORED]}, "dpo", "equal"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "z")}, "dpo", "differ in turn 1"),
        ({"chosen": turns("q", "a", "r", "b"), "rejected": turns("q", "a")}, "dpo", "only goes on"),
        ({"chosen": "Yes", "rejected": "No"}, "dpo", "no prompt in common"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "dpo", "answers are equal"),
    ],
)
def test_a_row_that_cannot_be_compared_is_refused(run, row, objective, message):
    data = tiny.write_rows("rows.jsonl", [row] * 2)
    assert message in run.finetune("--dry_run", data_path=data, objective=objective, status=2).err


def test_supervised_training_on_pairs_names_dpo_and_uneven_labels_are_weighed(run):
    assert "--objective dpo would" in run.examples(tiny.write_rows("pairs.jsonl", tiny.pairs(2)))[1].err
    rows = [row | {"label": index > 0} for index, row in enumerate(tiny.labelled(5))]
    assert "--desirable_weight 0.25" in compared(run, rows, "kto")[2].err
    assert "unevenly" not in compared(run, rows, "kto", desirable_weight=0.25)[2].err


def test_a_flipped_label_is_other_data(run):
    rows = tiny.labelled(4)
    options = {"data_path": tiny.write_rows("rows.jsonl", rows), "objective": "kto"}
    run.finetune(max_steps=1, **options)
    tiny.write_rows("rows.jsonl", [rows[0] | {"label": True}, *rows[1:]])
    assert "the tokenized data" in run.finetune(resume_from_checkpoint="run", status=2, **options).err
