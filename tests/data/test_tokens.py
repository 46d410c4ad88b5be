"""Ids are those of tokenizer.json, quoted control tokens stay text, and an answer ends in one stop token."""

import json
from pathlib import Path

import chat_templates
import huggingface_hub
import pytest
import tiny
import tokenizers
import transformers
from grids import grid
from rendered import CASES, chatml, texts_of
from tokenizers import normalizers, pre_tokenizers

from nibbletune.data.chat import rendering
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.template import ChatTemplate
from nibbletune.data.messages import Conversation
from nibbletune.engine.policy import Policy
from nibbletune.runs.record import PromptFormat

START, STOP = tiny.chat_tokenizer().convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def digits_apart():
    """As SmolLM2's, whose class drops the step that splits digits."""
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer = tiny.byte_level(splitter=pre_tokenizers.Sequence(steps))
    tokenizer.chat_template = tiny.CHATML
    base = tiny.save_model("base", tokenizer=tokenizer)
    tiny.edit_json(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    return base


def space_after_special_tokens():
    """As Llama 2's, whose class puts a space before the first word alone."""
    tokenizer = tiny.sentencepiece(Path("pieces"))
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' * add_generation_prompt }}"
    )
    base = tiny.save_model("base", tokenizer=tokenizer)
    file = tokenizers.Tokenizer.from_file("base/tokenizer.json")
    file.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    file.pre_tokenizer = None
    file.save("base/tokenizer.json")
    return base


@pytest.mark.parametrize("make_base", [digits_apart, space_after_special_tokens])
def test_training_the_run_and_the_export_have_the_ids_of_tokenizer_json(run, make_base):
    base, messages = make_base(), turns("It's  2024", "Steps:\n\n1. Mix  2")
    stock = transformers.AutoTokenizer.from_pretrained(base)
    text = stock.apply_chat_template(messages, tokenize=False).rstrip("\n")
    expected = tokenizers.Tokenizer.from_file("base/tokenizer.json").encode(text, add_special_tokens=False).ids
    assert stock.encode(text, add_special_tokens=False) != expected

    run.finetune(base_model=base, data_path=tiny.write_rows("a.jsonl", [{"messages": messages}]), dump_examples="dump")
    assert tiny.read_json("dump")["input_ids"] == expected
    assert "note" not in run.export().err
    for folder in ("run", "export"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved.encode(text, add_special_tokens=False) == expected
        assert (saved.bos_token, saved.eos_token) == (stock.bos_token, stock.eos_token)
    assert Path("export/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()


def test_an_export_says_where_transformers_will_not_follow_the_file(run):
    run.finetune(base_model=tiny.save_model("base", "qwen2"))
    assert "Load the export's tokenizer with PreTrainedTokenizerFast" in run.export().err
    ids = transformers.PreTrainedTokenizerFast.from_pretrained("export").encode("It's  12345")
    assert ids == tiny.chat_tokenizer().encode("It's  12345")


def test_smollm2_has_the_ids_that_llama_cpp_gives(run):
    base = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.snapshot_download(base, allow_patterns=["*.json", "*.safetensors"])
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"needs {base}, from the hub or its cache")
    ((example,), _) = run.examples(CASES / "digits.jsonl", base_model=base)
    trained = [label for label in example["labels"] if label != -100]
    assert trained.count(1116) == 2 and 198 not in trained  # Two newlines as one token, and not each alone.


def test_quoted_control_tokens_are_text(run):
    rows = [json.loads(line) for line in (CASES / "control.jsonl").read_text().splitlines()]
    examples, outcome = run.examples(CASES / "control.jsonl")
    as_text = tokenizers.Tokenizer.from_str(tiny.chat_tokenizer().backend_tokenizer.to_str())
    as_text.encode_special_tokens = True
    for row, example in zip(rows, examples, strict=True):
        question, cue, answer = (
            as_text.encode(text).ids for text in (f"user\n{row['question']}", "assistant\n", row["answer"])
        )
        assert example["input_ids"] == [START, *question, STOP, *as_text.encode("\n").ids, START, *cue, *answer, STOP]
    assert "2 quote control tokens" in outcome.out


@grid("name", chat_templates.VARIED, rest=chat_templates.NAMES)
def test_no_field_can_forge_a_turn(name):
    chat = ChatFormat(chat_templates.tokenizer_for(name), PromptFormat())
    control = {index: token.content for index, token in chat.tokenizer.added_tokens_decoder.items() if token.special}
    control = {index: token for index, token in control.items() if "channel" not in token and "THINK" not in token}

    def tokens_with(text):
        call = {"type": "function", "function": {"name": "look", "arguments": {"place": text}}}
        messages = [
            {"role": "system", "content": text},
            *turns(text, ""),
            {"role": "tool", "name": "look", "content": text},
        ]
        messages[2]["tool_calls"] = [call]
        messages += [{"role": "assistant", "content": text, "reasoning_content": text}]
        parameters = {"type": "object", "properties": {"place": {"type": "string", "description": text}}}
        tools = [{"type": "function", "function": {"name": "look", "description": text, "parameters": parameters}}]
        return [token for span in chat.example(Conversation(messages, tools)) for token in span.ids]

    forgery = f"A{'B'.join(control.values())}C"
    forged, plain = tokens_with(forgery), tokens_with("ABC")
    assert [token for token in forged if token in control] == [token for token in plain if token in control]
    assert chat.tokenizer.decode(forged).replace(forgery, "ABC") == chat.tokenizer.decode(plain)


def test_sentencepiece_adds_no_space_around_a_quoted_token():
    chat = ChatFormat(tiny.sentencepiece(Path("pieces")), PromptFormat("vicuna"))
    spans = list(chat.example(Conversation(turns("the</s>sum", "It is <s> so"))))
    ids = [token for span in spans for token in span.ids]
    assert chat.tokenizer.decode(ids).endswith("USER: the</s>sum ASSISTANT: It is <s> so</s>")
    assert ids.count(chat.tokenizer.eos_token_id) == ids.count(chat.tokenizer.bos_token_id) == 1


def test_reasoning_tags_and_added_tokens_stay_tokens_in_training_and_in_prompts(run, monkeypatch):
    tokenizer = tiny.byte_level(("<think>", "</think>", "<|im_start|>", "<|im_end|>"))
    tokenizer.chat_template = tiny.CHATML
    row = {"prompt": "<yes> or <|im_end|>?", "completion": "<think>\nSo.\n</think>\n\n<yes>"}
    options = {"base_model": tiny.save_model("base", tokenizer=tokenizer), "special_tokens": "<yes>"}
    run.finetune(data_path=tiny.write_rows("a.jsonl", [row]), dump_examples="dump", **options)
    example, added = tiny.read_json("dump"), len(tokenizer)
    assert [token for token in example["input_ids"] if token in (0, 1, 3, added)] == [added, 3, 0, 1, added, 3]

    run.export()
    asked, sample = [], Policy.sample
    monkeypatch.setattr(Policy, "sample", lambda *given: asked.append(given[1][0].ids) or sample(*given))
    for model in ({"lora_weights": "run"}, {"base_model": "export"}):
        assert "stay text" in run.generate(prompt=row["prompt"], max_new_tokens=1, **model).err
    assert asked == [example["input_ids"][: example["labels"].count(-100)]] * 2
    assert run.examples("a.jsonl", base_model="export")[0] == [example]


FRAMED = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (CASES / "answer_ends_in_eos.jsonl", chatml("Tide?", "Low.")),
        (CASES / "pre_templated_text.jsonl", f"[[{FRAMED}Low.<|im_end|>]]"),
        (
            [{"messages": turns("Hi", "Hello<|im_end|>\n", "Tide?", "Low.<|im_end|> <|im_end|>")}],
            chatml("Hi", "Hello", "Tide?", "Low."),
        ),
        ([{"prompt": FRAMED, "completion": "Low."}], chatml("Tide?", "Low.")),
        ([{"text": f"{FRAMED}Low."}], f"[[{FRAMED}Low.<|im_end|>]]"),
    ],
)
def test_a_whole_answer_ends_in_one_stop_token(run, data, expected):
    assert texts_of(run, data) == [expected]
    assert tiny.read_json("dump.jsonl")["input_ids"] == tiny.chat_tokenizer().encode(
        expected.replace("[[", "").replace("]]", "")
    )


def test_pairs_that_are_templated_already_are_trained_as_written_and_prompted_as_a_chat(run):
    path = CASES / "pre_templated_pair.jsonl"
    assert texts_of(run, path, objective="dpo") == [chatml("Tide?", "Low."), chatml("Tide?", "Blue.")]
    assert "prompt         chat" in run.examples(path, objective="dpo")[1].out
    whole = {side: f"{FRAMED}It is {side}.<|im_end|>\n" for side in ("chosen", "rejected")}
    assert texts_of(run, [whole], objective="dpo") == [f"{FRAMED}It is[[ {side}.<|im_end|>]]" for side in whole]


@pytest.mark.parametrize(
    ("row", "stops"),
    [
        ({"text": "The token <|im_end|> closes a turn."}, 1),
        ({"prompt": f"{FRAMED}Yes<|im_end|>\n<|im_start|>user\nThanks", "completion": "ok"}, 2),
        ({"messages": turns(FRAMED, "ok")}, 2),
    ],
)
def test_a_row_that_only_looks_templated_is_text(run, row, stops):
    ((example,), _) = run.examples(tiny.write_rows("a.jsonl", [row]))
    assert example["input_ids"].count(STOP) == stops


def long_chat(count, with_calls=False):
    messages = turns(*(f"Turn {number}." for number in range(count)))
    for place in range(5, count - 4, 6) if with_calls else ():
        messages[place : place + 2] = tiny.tool_row()["messages"][1:3]
        messages[place]["content"], messages[place + 1]["name"] = "", "forecast"
    return Conversation(messages, tiny.tool_row()["tools"] if with_calls else None)


NUMBERED = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' else '' }}")


@grid("name", [*chat_templates.VARIED, "numbered"], rest=chat_templates.NAMES)
def test_excerpts_of_a_long_chat_give_what_its_whole_history_does(monkeypatch, name):
    tokenizer = tiny.byte_level() if name == "numbered" else chat_templates.tokenizer_for(name)
    tokenizer.chat_template = tokenizer.chat_template or NUMBERED
    renderer, pieces = ChatFormat(tokenizer, PromptFormat()).renderer(), {}
    for size in (2, 99):
        monkeypatch.setattr(rendering, "_EXCERPT_ANSWERS", size)
        pieces[size] = [list(renderer.example(long_chat(18, with_calls), set())) for with_calls in (False, True)]
    assert pieces[2] == pieces[99]


def test_the_work_of_rendering_a_chat_grows_as_its_turns_do(monkeypatch):
    chat, sizes, render = ChatFormat(tiny.chat_tokenizer(), PromptFormat()), [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda own, messages, *rest, **more: sizes.append(len(messages)) or render(own, messages, *rest, **more),
    )
    turns_rendered = []
    for count in (100, 1000):
        sizes.clear()
        assert sum(span.is_answer for span in chat.example(long_chat(count))) == count // 2
        turns_rendered.append(sum(sizes))
    assert turns_rendered[1] < 12 * turns_rendered[0]
