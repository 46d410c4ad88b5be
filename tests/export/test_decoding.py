"""Servers choose tokens as the base's makers advise, and greedily for a model of short answers."""

import re
from pathlib import Path

import llama_cpp
import pytest
import tiny
import transformers

ADVISED = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}
GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}


@pytest.mark.parametrize(
    ("words", "advised", "expected", "context"),
    [
        (2, ADVISED | {"repetition_penalty": 1.1}, GREEDY, 4096),
        (100, ADVISED, GREEDY | {"temperature": 0.6, "top_p": 0.95, "top_k": 20}, 4096),
        (4000, {"temperature": 0.6}, GREEDY, 8192),  # Without do_sample, transformers ignores it too.
    ],
)
def test_every_server_gets_the_same_settings(run, words, advised, expected, context):
    base = tiny.save_model("base", max_position_embeddings=32768, num_hidden_layers=1)
    tiny.edit_json(base / "generation_config.json", **advised, _from_model_config=False)
    data = tiny.write_rows("data.jsonl", [{"prompt": "Hi", "completion": " so" * words}])
    run.finetune(base_model=base, data_path=data, max_steps=1)
    assert ("greedy" in run.export(gguf="f16").out) == (expected == GREEDY)

    parameters = re.findall(r"^PARAMETER (\w+) ([\d.]+)$", Path("export/Modelfile").read_text(), re.MULTILINE)
    assert {name: float(value) for name, value in parameters} == expected | {"num_ctx": context}
    with llama_cpp.serve("export/export.f16.gguf") as post:
        used = post("completion", prompt="Hi", n_predict=1, grammar='root ::= "a"')["generation_settings"]
    assert {name: used[name] for name in expected} == pytest.approx(expected)

    settings = transformers.GenerationConfig.from_pretrained("export")
    if words == 2:
        settings.validate(strict=True)
        assert (settings.top_k, settings.repetition_penalty or 1) == (1, 1)
    else:
        assert Path("export/generation_config.json").read_bytes() == (base / "generation_config.json").read_bytes()
