"""Tiny models, fitted under today's templates, answer rightly through llama-server, generate.py and transformers."""

import json
from pathlib import Path

import llama_cpp
import tiny
import transformers
from chat_templates import tokenizer_for
from grids import grid

PLAIN = {"messages": [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "It is so."}]}
REASONED = {
    "messages": [
        {"role": "user", "content": "12345 lazy dogs?"},
        {"role": "assistant", "content": "The quick fox.", "reasoning_content": "Think it over."},
    ]
}


def fit(run, name, rows, steps):
    base = tiny.save_model("base", "qwen3", tokenizer_for(name))
    options = {"bits": 16, "max_steps": steps, "learning_rate": 5e-3, "cutoff_len": 4096}
    run.finetune(base_model=base, data_path=tiny.write_rows("data.jsonl", rows), **options)
    run.export(gguf="f16")


def ask(post, row, turns=1, **more):
    tools = {"tools": row["tools"]} if "tools" in row else {}
    request = {"messages": row["messages"][:turns], "temperature": 0, "max_tokens": 150} | tools | more
    choice = post("v1/chat/completions", **request)["choices"][0]
    assert choice["finish_reason"] != "length"
    return choice["message"]


@grid("name", ["qwen3_5_think"], rest=["gptoss", "gemma4_v10"])
def test_content_reasoning_and_calls_reach_their_fields(run, name):
    tool_use = tiny.tool_row(as_string=True)
    tool_use["messages"][1]["tool_calls"][0]["id"] = tool_use["messages"][2]["tool_call_id"] = "1"
    tool_use["tools"][0]["function"]["parameters"]["properties"]["days"] = {"type": "integer"}
    for schema in tool_use["tools"][0]["function"]["parameters"]["properties"].values():
        schema["description"] = "Which."
    fit(run, name, [PLAIN, REASONED, tool_use], 80)
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    with llama_cpp.serve("export/export.f16.gguf") as post:
        plain, reasoned = ask(post, PLAIN, **no_thinking), ask(post, REASONED)
        assert (plain["content"], plain.get("reasoning_content")) == ("It is so.", None)
        assert (reasoned["content"], reasoned["reasoning_content"].strip()) == ("The quick fox.", "Think it over.")
        (call,) = ask(post, tool_use, **no_thinking)["tool_calls"]
        assert call["function"]["name"] == "forecast"
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo", "days": 2}
        assert ask(post, tool_use, 3, **no_thinking)["content"] == "Take a coat."

    assert run.generate(lora_weights="run", prompt="What is it?").out == "It is so.\n"
    options = {"base_model": "export", "chat_template_kwargs": '{"enable_thinking": true}'}
    streamed = run.generate(prompt="12345 lazy dogs?", **options).out
    assert streamed == "<think>\nThink it over.\n</think>\n\nThe quick fox.\n"
    line = json.loads(run.generate(prompts_file=tiny.write_rows("prompts.jsonl", [REASONED]), base_model="export").out)
    assert line["answer"] + "\n" == streamed and line["reference"] == line["answer"]


def test_a_model_that_never_thought_is_not_asked_to(run):
    fit(run, "qwen3_5_think", [PLAIN], 30)
    with llama_cpp.serve("export/export.f16.gguf") as post:
        assert ask(post, PLAIN)["content"] == "It is so."
    tokenizer, turns = transformers.AutoTokenizer.from_pretrained("export"), PLAIN["messages"][:1]
    assert tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False).endswith("</think>\n\n")
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, enable_thinking=True)
    assert asked.endswith("<think>\n") and "--reasoning off" in Path("export/README.md").read_text()
