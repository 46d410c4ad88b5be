"""llama-server and Ollama, with no flags, prompt an export with the trained ids and show its whole answer."""

import copy
import itertools
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import processes
import psutil
import pytest
import tiny
import torch
import transformers
from chat_templates import FOLDER, tokenizer_for
from grids import grid
from safetensors.torch import load_file, save_file
from test_gguf import base_gguf
from test_ollama import EXPORTED
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from nibbletune.export.llama_cpp import server, server_check
from nibbletune.export.llama_cpp.vocabulary import Vocabulary

TEMPLATES = {
    "mistral": (FOLDER / "mistral_v3.jinja").read_text(),
    "no BOS": (
        "{% for m in messages %}{{ m.role + '\\n' + m.content + '</s>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
    ),
    "some spaces": (
        "<s>{% for m in messages %}"
        "{{ '[INST] ' + m.content + '[/INST]So:' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"
    ),
}
SPACE_RULES = ("first", "always", "normalizer")
HEADLESS = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}\n"
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(itertools.cycle(("user", "assistant")), ("What is it?", "the fox", "And so?", "lazy dogs"))
]
LABELS = {"Great stuff": "<|POS|>", "Awful stuff": "<|NEG|>", "Tag Hull": "<loc>Hull</loc>"}


def sentencepiece_base(rule, template):
    """With each of the three ways in which a tokenizer.json puts SentencePiece's space before text."""
    raw = Tokenizer.from_str(tiny.sentencepiece(Path("pieces")).backend_tokenizer.to_str())
    if rule == "normalizer":
        raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        raw.pre_tokenizer = None
    else:
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=rule, split=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[template]
    base = tiny.save_model("base", tokenizer=tokenizer, initializer_range=0.2)
    weights = load_file(base / "model.safetensors")
    no_characters = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in (0, *range(0x80, 0x100))])
    weights["lm_head.weight"][no_characters] = 0  # Ollama would skip them, and report on a later token.
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    return base


def last_prompt(example):
    return example["input_ids"][: max(place for place, label in enumerate(example["labels"]) if label == -100) + 1]


def fit(run, answers, *flags, **options):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    data = tiny.write_rows("data.jsonl", rows)
    return run.finetune(*flags, data_path=data, bits=16, max_steps=30, learning_rate=1e-2, **options)


def answers_everywhere(create, prompts):
    """Each program's answers, with nothing said of how to decode."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    with llama_cpp.serve("export/export.f16.gguf") as post:
        choices = [post("v1/chat/completions", messages=chat, max_tokens=40)["choices"][0] for chat in chats]
    ask, pipeline = create("export/Modelfile"), transformers.pipeline("text-generation", "export", device="cpu")
    return {
        "llama-server": [choice["message"]["content"] for choice in choices],
        "ollama": [ask(messages=chat)["message"]["content"] for chat in chats],
        "pipeline": [pipeline(chat)[0]["generated_text"][-1]["content"] for chat in chats],
    }


@grid(
    ("rule", "template"),
    [("first", "mistral"), ("first", "no BOS"), ("always", "some spaces")],
    rest=itertools.product(SPACE_RULES, TEMPLATES),
)
def test_both_servers_build_the_trained_ids(run, create, rule, template):
    options = {"base_model": sentencepiece_base(rule, template), "bits": 16, "max_steps": 1}
    (example,), _ = run.examples(tiny.write_rows("data.jsonl", [{"messages": CHAT}]), **options)
    run.finetune(data_path="data.jsonl", **options)
    assert "same ids" in run.export(gguf="f16").out
    ids = last_prompt(example)
    assert (
        transformers.AutoTokenizer.from_pretrained("export").apply_chat_template(
            CHAT[:-1], add_generation_prompt=True, return_dict=False
        )
        == ids
    )
    expected = tiny.stock_model("export")(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3).values.tolist()

    with llama_cpp.serve("export/export.f16.gguf") as post:
        prompt = post("apply-template", messages=CHAT[:-1])["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == ids
        reply = post("v1/chat/completions", messages=CHAT[:-1], max_tokens=1, grammar='root ::= "a"')
        assert reply["usage"]["prompt_tokens"] == len(ids)
    reply = create("export/Modelfile")(messages=CHAT[:-1], logprobs=True, top_logprobs=3)
    assert reply["prompt_eval_count"] == len(ids)
    assert [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]] == pytest.approx(expected, abs=0.03)


def test_the_adapters_command_builds_them_on_a_base_with_llama_cpps_usual_settings(run):
    options = {"base_model": sentencepiece_base("first", "no BOS"), "max_steps": 1}
    (example,), _ = run.examples(tiny.write_rows("data.jsonl", [{"messages": CHAT}]), **options)
    run.finetune(data_path="data.jsonl", **options)
    flags = shlex.split(run.export("--gguf_adapter").out.partition("BASE.gguf")[2].splitlines()[0])
    base = base_gguf(run)
    reader = gguf.GGUFReader(base, "r+")
    for key in ("add_bos_token", "add_space_prefix"):
        reader.fields[f"tokenizer.ggml.{key}"].parts[-1][0] = True
    reader.data.flush()
    with llama_cpp.serve(base, *flags) as post:
        prompt = post("apply-template", messages=CHAT[:-1])["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == last_prompt(example)


@grid("rule", [None], rest=SPACE_RULES)
def test_added_tokens_appear_in_the_answers(run, create, rule):
    base = sentencepiece_base(rule, "no BOS") if rule else run.model
    fit(
        run,
        LABELS,
        "--special_tokens",
        "<|POS|>",
        "<|NEG|>",
        "<loc>",
        "</loc>",
        base_model=base,
        system_prompt="<|POS|>?",
    )
    assert "3 of 3 answers" in run.export(gguf="f16").out
    for program, answers in answers_everywhere(create, LABELS).items():
        assert answers == list(LABELS.values()), program


@pytest.mark.parametrize("rule", SPACE_RULES)
def test_no_space_is_trained_after_an_added_token(run, rule):
    base = sentencepiece_base(rule, "no BOS")
    data = tiny.write_rows("data.jsonl", [{"prompt": "Tag", "completion": "in <loc>Hull</loc> now"}])
    (example,), _ = run.examples(data, "--special_tokens", "<loc>", "</loc>", base_model=base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<loc>", "</loc>"], special_tokens=True)
    assert tiny.trained_texts(tokenizer, example) == ["in <loc>Hull</loc> now</s>"]


@grid("rule", ["always"], rest=SPACE_RULES)
def test_an_earlier_answer_with_added_tokens_is_trained_as_a_server_sends_it(run, rule):
    llama_cpp.require("llama-server")
    chat = [CHAT[0], {"role": "assistant", "content": "in <loc>Hull</loc>now"}, *CHAT[2:]]
    options = {"base_model": sentencepiece_base(rule, "no BOS"), "bits": 16, "max_steps": 1}
    tokens = "--special_tokens", "<loc>", "</loc>"
    examples, _ = run.examples(tiny.write_rows("data.jsonl", [{"messages": chat}]), *tokens, **options)
    run.finetune(*tokens, data_path="data.jsonl", **options)
    assert "same ids" in run.export(gguf="f16").out
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    trained = [text for example in examples for text in tiny.trained_texts(tokenizer, example)]
    assert trained == ["in <loc>Hull</loc>now</s>", "lazy dogs</s>"]
    with llama_cpp.serve("export/export.f16.gguf") as post:
        prompt = post("apply-template", messages=chat[:-1])["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == last_prompt(examples[-1])


def test_another_tools_added_token_is_shown_too(run):
    fit(run, {"Great stuff": "<|POS|>"}, special_tokens="<|POS|>")
    Path("run/run.json").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    tokenizer.add_tokens(["<|POS|>"], special_tokens=True)
    tokenizer.save_pretrained("run")
    run.export()
    exported = transformers.AutoTokenizer.from_pretrained("export")
    assert exported.decode(tokenizer.encode("<|POS|><|im_end|>"), skip_special_tokens=True) == "<|POS|>"


def test_added_tokens_that_end_a_turn_stay_special(run):
    Path("own.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|stop|>"))
    notices = run.finetune("--special_tokens", "<|stop|>", "<EOT>", chat_template="own.jinja", max_steps=1).err
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    assert tokenizer.decode(tokenizer.encode("<EOT><|stop|>"), skip_special_tokens=True) == "<EOT>"
    assert "llama.cpp takes <EOT> for a control token" in notices


def test_a_template_with_no_generation_prompt_gets_one(run, create):
    Path("headless.jinja").write_text(HEADLESS)
    assert "no generation prompt" in fit(run, {"What is it?": "It is so."}, chat_template="headless.jinja").err
    run.export(gguf="f16")
    assert list(answers_everywhere(create, ["What is it?"]).values()) == [["It is so."]] * 3

    Path("run/chat_template.jinja").write_text(HEADLESS)  # As another tool's adapter has it.
    assert "no generation prompt" in run.export("--overwrite_output_dir").err
    turns = CHAT[:1]
    asked = transformers.AutoTokenizer.from_pretrained("export").apply_chat_template(turns, add_generation_prompt=True)
    assert asked == tiny.chat_tokenizer().apply_chat_template(turns, add_generation_prompt=True)


def test_a_difference_in_ids_fails_the_export_and_is_shown(run, monkeypatch):
    llama_cpp.require("llama-server")
    run.finetune(data_path=tiny.write_rows("data.jsonl", [{"prompt": "Is 12345 so?", "completion": "No."}]))
    write = Vocabulary.write

    def without_merges_of_digits(vocabulary, *arguments):
        vocabulary.merges = [pair for pair in vocabulary.merges if not pair[1].isdigit()]
        write(vocabulary, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Vocabulary, "write", without_merges_of_digits)
        error = run.export(gguf="f16", status=1).err
        assert "other ids than were trained" in error and "of row 1" in error and not Path("export").exists()
        assert "'Ġ12345'" in error.partition("  trained")[2].partition("llama.cpp")[0] and "'1', '2'" in error
        run.export(gguf="f16", verify=False)

    Path("run/chat_template.jinja").write_text(tiny.CHATML.replace("\n{{ m.content", " {{ m.content"))
    assert "other ids than were trained" in run.export(output_dir="edited", gguf="f16", status=1).err


def test_what_llama_cpp_cannot_do_is_named(run, monkeypatch):
    llama_cpp.require("llama-server")
    fit(run, {"Great stuff": "<|POS|>"}, special_tokens="<|POS|>")
    with monkeypatch.context() as patch:
        patch.setattr(Vocabulary, "_put", as_control(Vocabulary._put))
        assert "leaves <|POS|> out of the answers" in run.export(gguf="f16", status=1).err
    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "add_block_count", lambda writer, count: None)
        assert "block_count" in run.export(gguf="f16", status=1).err.partition("cannot serve")[2]
    with monkeypatch.context() as patch:
        patch.setattr(server_check.ServerCheck, "_answer", lambda *_: server_check.Answer((5, 6), (7, 8)))
        assert "0 of 3 answers" in run.export(gguf="f16").out
    monkeypatch.setenv("PATH", "")
    assert "llama.cpp is not asked" in run.export(output_dir="unasked", gguf="f16").err


def as_control(put):
    def putting(vocabulary, index, token, kind):
        put(vocabulary, index, token, gguf.TokenType.CONTROL if token == "<|POS|>" else kind)

    return putting


@grid("name", ["llama3_1"], rest=[*EXPORTED, "olmo3_instruct"])
def test_real_templates_pass_with_every_kind_of_prompt(run, name):
    llama_cpp.require("llama-server")
    tool_use = tiny.tool_row()
    tool_use["messages"][1]["tool_calls"][0]["id"] = tool_use["messages"][2]["tool_call_id"] = "call12345"
    tool_use["tools"][0]["function"]["parameters"]["properties"]["city"]["description"] = "Which."
    tool_use["messages"][1]["tool_calls"][0]["function"]["arguments"]["days"] = 2.0  # llama.cpp writes 2.
    with_system = [{"role": "system", "content": "Be brief, cafe\u0301."}, *CHAT[:2]]
    calling = tool_use | {"messages": tool_use["messages"][:2]}
    data = tiny.write_rows("data.jsonl", [{"messages": CHAT}, {"messages": with_system}, tool_use, calling])
    base = tiny.save_model("base", "qwen3", tokenizer_for(name))
    run.finetune(base_model=base, data_path=data, max_steps=1, bits=16, skip_bad_rows=True)
    notices = run.export(gguf="f16").err
    compared = tiny.read_json("export/export.json")["gguf"][0]["llama_cpp"]["prompts"]
    assert compared == 4 + 2 - ("cannot serve 1 of" in notices)  # Two prompts are built in.


def test_odd_system_prompts_dates_and_names_pass(run):
    llama_cpp.require("llama-server")
    tokenizer = copy.deepcopy(tokenizer_for("llama3_1"))
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    rows = [{"messages": CHAT, "chat_template_kwargs": {"date_string": f"0{day} Jan 2001"}} for day in (1, 2, 3)]
    options = {
        "base_model": tiny.save_model("base", "qwen3", tokenizer),
        "data_path": tiny.write_rows("data.jsonl", rows),
    }
    run.finetune(system_prompt='Cafe\u0301 \x1b \\ "so"', max_steps=1, **options)
    assert "same ids" in run.export(output_dir="taught-by-phi3", gguf="f16").out


def test_tools_that_a_server_would_rewrite_are_pointed_out(run):
    usual, strict = tiny.tool_row(), tiny.tool_row()
    strict["tools"][0]["function"]["strict"] = True
    _, outcome = run.examples(tiny.write_rows("data.jsonl", [usual, strict]))
    assert "in 1 row, llama.cpp would write a tool otherwise" in outcome.err


def test_a_server_that_exits_before_it_logs_why_is_started_again(run, monkeypatch):
    program = Path("forgetful").absolute()
    program.write_text("#!/bin/sh\necho loading\n[ -e tried ] && echo 'error: the cause'\ntouch tried\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setattr(server, "PROGRAM", str(program))
    with pytest.raises(server.ServerError, match=r"^error: the cause$"), server.serving(Path("a.gguf"), 64):
        pass


def test_a_killed_export_leaves_no_server(run):
    llama_cpp.require("llama-server")
    run.finetune(max_steps=1)
    run.export(gguf="f16", verify=False)
    code = "from nibbletune.export.llama_cpp.server import serving\n"
    code += "with serving('export/export.f16.gguf', 64): print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        (server,) = psutil.Process(job.pid).children()
        job.kill()
    processes.wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, seconds=20)


def test_without_the_runs_cache_built_in_prompts_are_asked(run):
    llama_cpp.require("llama-server")
    run.finetune(cache_dir="cache", data_path=tiny.write_rows("data.jsonl", [{"prompt": "Rare", "completion": "Yes"}]))
    assert "built-in ones" not in run.export(gguf="f16").err
    shutil.rmtree("cache")
    assert "built-in ones" in run.export("--overwrite_output_dir", gguf="f16").err
    assert tiny.read_json("export/export.json")["gguf"][0]["llama_cpp"]["prompts"] == 2
