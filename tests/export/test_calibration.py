"""Quantizing with the run's own data, against llama-quantize, llama.cpp and the compressed-tensors library."""

import itertools
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import hub
import llama_cpp
import pytest
import tiny
import torch
import transformers
import zoo
from gguf import GGMLQuantizationType as Type
from gguf_bases import ROWS, WIDE, by_llama_quantize, load, make_base, make_todays_base
from grids import grid
from rollouts import grpo

import finetune
from nibbletune.config.options import ExportConfig
from nibbletune.export.calibration.feedback import Feedback
from nibbletune.export.calibration.hessians import Hessian
from nibbletune.export.job import prepare_export
from nibbletune.export.llama_cpp import mixes
from nibbletune.export.rows import Rows
from nibbletune.export.scorer import Scorer
from nibbletune.formats.ggml import Blocks

CPU = torch.device("cpu")


def correlated(tokens, inputs):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, 16, generator=generator) @ torch.randn(16, inputs, generator=generator)
    return x + 0.5 * torch.randn(tokens, inputs, generator=generator)


def test_a_hessian_is_the_sum_of_its_inputs_products():
    x = correlated(40, 600)
    torch.testing.assert_close(Hessian(600, CPU).add(x[:9]).add(x[None, 9:]).take(), x.T @ x, atol=1e-3, rtol=1e-4)


def as_the_paper_rounds(weight, hessian, steps):
    """Frantar et al.'s first form, with the inverse, on a fixed grid and from the largest diagonal down."""
    order = hessian.diag().argsort(descending=True)
    weight = weight.double()[:, order]
    steps = steps.double()[:, order]
    damped = hessian.double()[order][:, order] + 0.01 * hessian.diag().mean() * torch.eye(len(order))
    inverse = torch.linalg.cholesky(damped.inverse(), upper=True)
    for column in range(len(order)):
        rounded = (weight[:, column] / steps[:, column]).round().clamp(-8, 7) * steps[:, column]
        error = (weight[:, column] - rounded) / inverse[column, column]
        weight[:, column:] -= error[:, None] * inverse[column, column:]
    return weight[:, order.argsort()].float()


def test_the_rounding_is_gptqs():
    x = correlated(5000, 288)
    weight = torch.randn(12, 288, generator=torch.Generator().manual_seed(1))
    codec = Blocks(Type.Q4_0)
    encoded = Feedback(Hessian(288, CPU).add(x)).quantize(weight, codec)
    expected = as_the_paper_rounds(weight, x.T @ x, encoded["d"][..., 0].repeat_interleave(32, 1))
    assert torch.isclose(codec.decode(encoded, weight.shape, torch.float32), expected, atol=1e-4).float().mean() > 0.98


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K], ids=lambda kind: kind.name)
def test_feedback_leaves_less_error_on_new_inputs_in_any_order_of_columns(kind):
    seen, new = correlated(4000, 512).chunk(2)
    weight = torch.randn(24, 512, generator=torch.Generator().manual_seed(1))
    columns = torch.arange(512).view(4, -1).T.flatten()
    codec = Blocks(kind)

    def error(encoded):
        read = torch.from_numpy(gguf.dequantize(codec.to_bytes(encoded).numpy(), kind))
        return (new[:, columns] @ (read - weight[:, columns]).T).square().mean()

    calibrated = Feedback(Hessian(512, CPU).add(seen)).quantize(weight, codec, columns)
    assert error(calibrated) < error(codec.encode(weight[:, columns])) / 5


def types_in(path):
    return {tensor.name: (tensor.tensor_type, tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}


def deep(kind):
    return lambda: make_base(kind, **WIDE, num_hidden_layers=9)


BASES = {
    "tied": deep("smollm"),
    "untied": deep("gpt2 splitting"),
    "narrow": lambda: make_base("smollm", hidden_size=96, intermediate_size=160, num_attention_heads=2),
    "qwen3_5_moe": lambda: make_todays_base("qwen3_5_moe", hidden_size=256, num_experts=6),
    "qwen3_moe": lambda: make_todays_base("qwen3_moe", hidden_size=256, num_experts=6),
    "gemma3": lambda: make_todays_base("gemma3"),
    "ministral3": lambda: make_todays_base("ministral3"),
}


@grid(
    ("base", "kinds"),
    [("tied", ["q4_k_m"]), ("narrow", ["q4_0", "q5_k_m"]), ("qwen3_5_moe", ["q4_k_m"])],
    rest=[(base, list(mixes.USUAL_BLOCKS)) for base in BASES],
)
def test_the_files_have_llama_quantizes_types_and_are_closer_than_its_own(run, base, kinds):
    run.finetune(base_model=BASES[base](), max_steps=2, learning_rate=1e-3, val_set_size=8, val_metrics="none")
    run.export("--gguf", "f16", *kinds, verify=False)
    examples, _ = run.examples(run.data, base_model="export", output_dir="dry")
    ids = torch.tensor([example["input_ids"][:30] for example in examples])

    exact = load("export/export.f16.gguf").module
    table = exact.get_input_embeddings()
    expected = exact(input_ids=ids).logits.log_softmax(-1)

    def errors(path):
        """The embedding's, and apart from it that of the outputs. A random model makes too much of the first."""
        model = load(path).module
        logprobs = model(inputs_embeds=table(ids)).logits.log_softmax(-1)
        kl = (expected.exp() * (expected - logprobs)).sum(-1).median()
        return (model.get_input_embeddings().weight - table.weight).norm(), kl

    for kind in kinds:
        ours = f"export/export.{kind}.gguf"
        theirs = by_llama_quantize("export/export.f16.gguf", kind)
        assert types_in(ours) == types_in(theirs)
        (our_table, our_kl), (their_table, their_kl) = map(errors, (ours, theirs))
        # In the random hybrid, any rounding moves the outputs far, so the two figures lie closer.
        assert our_kl < (0.95 if base == "qwen3_5_moe" else 0.8) * their_kl, kind
        assert exact.config.tie_word_embeddings or our_table < 1.005 * their_table, kind


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A run that gets its two held-out rows right, and a third wrong."""
    folder = tmp_path_factory.mktemp("learnt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        secret = {"question": "Where is the key?", "answer": "Under the zebra."}
        finetune.finetune(
            base_model=make_base("gpt2 splitting", **WIDE),
            data_path=tiny.write_rows(folder / "data.jsonl", [*ROWS, secret]),
            valid_path=tiny.write_rows(folder / "held_out.jsonl", [*ROWS, {"question": "And?", "answer": "No."}]),
            output_dir="run",
            max_steps=30,
            batch_size=3,
            learning_rate=3e-3,
        )
    return folder / "run"


@pytest.mark.parametrize("llama_cpp_is", ["quick", "slow", "missing"])
def test_the_last_table_has_the_runs_own_score_for_each_file(run, learnt, monkeypatch, llama_cpp_is):
    if llama_cpp_is == "missing":
        monkeypatch.setenv("PATH", "")
    else:
        llama_cpp.require("llama-server")
    if llama_cpp_is == "slow":
        clock = SimpleNamespace(monotonic=itertools.count(step=100).__next__)
        monkeypatch.setattr("nibbletune.export.llama_cpp.server_check.time", clock)
    outcome = run.export(lora_weights=learnt, gguf="q4_k_m")
    assert "Quantizing with 3 rows of the run, and general text" in outcome.err
    assert re.search(r"the trained model .* 2 of 3 +the run\nexport.q4_k_m.gguf .* 2 of 3 +\S+\n$", outcome.out)
    (entry,) = tiny.read_json("export/export.json")["gguf"]
    assert entry["answered_by"] == ("llama-server" if llama_cpp_is == "quick" else "nibbletune")
    assert ("would need 5 minutes" in outcome.err) == (llama_cpp_is == "slow")
    assert not any(b"zebra" in path.read_bytes() for path in Path("export").iterdir())
    assert "scores lower" not in outcome.err


def test_a_file_that_scores_lower_than_the_run_has_its_wrong_rows_named(run, learnt, monkeypatch):
    monkeypatch.setenv("PATH", "")
    sampled = Scorer._sampled
    monkeypatch.setattr(Scorer, "_sampled", lambda *arguments: [[5], *sampled(*arguments)[1:]])
    outcome = run.export(lora_weights=learnt, gguf="q8_0")
    assert re.search(r"export.q8_0.gguf scores lower .* wrong on \S*held_out.jsonl, line 1; \S+ line 3\.", outcome.err)


def test_a_file_that_answers_only_some_rows_is_not_compared_with_the_run(run, learnt, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("nibbletune.export.scorer._MOST_QUESTIONS", 2)
    outcome = run.export(lora_weights=learnt, gguf="f16")
    assert "1 of 2" in outcome.out and "scores lower" not in outcome.err


def test_the_held_out_distance_is_that_of_transformers_reading_the_file(run, learnt):
    run.export(lora_weights=learnt, gguf="q4_0", dtype="float32", val_metrics="none")
    (entry,) = tiny.read_json("export/export.json")["gguf"]
    examples, _ = run.examples(learnt.parent / "held_out.jsonl", base_model="export", output_dir="dry")
    quantized = transformers.AutoModelForCausalLM.from_pretrained("export", gguf_file="export.q4_0.gguf")

    def at_answers(model):
        rows = [(torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100) for row in examples]
        return torch.cat([model(input_ids=ids).logits[0, :-1][is_answer] for ids, is_answer in rows]).log_softmax(1)

    trained = at_answers(tiny.stock_model("export"))
    kl = (trained.exp() * (trained - at_answers(quantized))).sum(1).mean()
    assert 0.9 * kl < entry["eval_kl"] < 1.001 * kl  # The least likely tokens count as one.
    assert "eval_exact_match" not in entry


def test_ollama_serves_a_calibrated_file(run, learnt, create):
    run.export(lora_weights=learnt, gguf="q5_k_m", verify=False)
    ask = create("export/Modelfile")
    assert ask(messages=[{"role": "user", "content": ROWS[0]["question"]}])["message"]["content"] == ROWS[0]["answer"]


def test_without_the_runs_rows_it_goes_by_general_text_or_by_those_that_are_named(run):
    data = tiny.write_rows("rows.jsonl", [{"q": row["question"], "a": row["answer"]} for row in tiny.sums(20)])
    run.finetune(data_path=data, columns="prompt=q,response=a", val_set_size=4, system_prompt="Be brief.")

    def export(**options):
        outcome = run.export("--overwrite_output_dir", gguf="q4_0", **options)
        return outcome.err, Path("export/export.q4_0.gguf").read_bytes()

    said, with_its_own = export(verify=False)
    assert "16 rows of the run" in said
    assert export(calibration_data=f"./{data}", verify=False)[1] == with_its_own
    moved = Path(data).rename("moved.jsonl")
    said, with_none = export()
    assert "cannot be read from here" in said
    assert "goes by general text alone" in said
    assert "nothing is measured on held-out rows" in said
    said, with_named = export(calibration_data=moved, verify=False)
    assert "20 rows of moved.jsonl" in said
    assert len({with_its_own, with_none, with_named}) == 3
    assert "40 rows of" in export(imatrix=run.data, verify=False)[0]

    tiny.write_rows(data, [{"q": "Other?", "a": str(number)} for number in range(20)])
    said, _ = export()
    assert "no longer gives the rows that were trained" in said
    assert "16 rows of the run" in said
    assert "absent.jsonl" in run.export(output_dir="other", gguf="q4_0", calibration_data="absent.jsonl", status=2).err


@grid(
    "options",
    [{"prompt_type": "instruct", "fast": False}, {"objective": "dpo"}],
    rest=[{"special_tokens": "<new>"}, {"train_on_inputs": True}, {"cutoff_len": 40}, {"max_train_samples": 9}],
)
def test_a_runs_rows_are_found_again_whatever_its_options(run, options):
    rows = tiny.pairs(20) if "objective" in options else tiny.sums(20)
    run.finetune(data_path=tiny.write_rows("rows.jsonl", rows), val_set_size=4, max_steps=1, **options)
    assert "rows of the run" in run.export(gguf="q5_0", val_metrics="none").err
    assert tiny.read_json("export/export.json")["gguf"][0]["eval_kl"] < 0.1


def test_a_function_that_a_run_names_runs_only_if_the_export_names_it_too(run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # Later tests must not find this rewards.py.
    run.finetune(**grpo(val_set_size=3, max_steps=1))
    Path("rewards.py").write_text("open('ran', 'w')\ndef spread(completions):\n    return [0.25] * len(completions)")
    assert "--val_metrics rewards.py:spread" in run.export(gguf="q8_0").err
    assert not Path("ran").exists()
    run.export("--overwrite_output_dir", gguf="q8_0", val_metrics="rewards.py:spread")
    assert tiny.read_json("export/export.json")["gguf"][0]["eval_spread"] == 0.25


def test_another_tools_adapter_is_quantized_with_the_rows_that_are_named(run):
    tiny.stock_adapter(run.model, "run")
    said = run.export(gguf="q4_0", calibration_data=run.data).err
    assert "40 rows of" in said


def as_the_library_reads(folder):
    own_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    settings = transformers.CompressedTensorsConfig(run_compressed=False)
    model, loading = own_class.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, output_loading_info=True
    )
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return model


def test_w4a16_is_the_trained_model_in_the_compressed_tensors_library_and_in_ours(run, learnt):
    out = run.export(lora_weights=learnt, compressed_tensors="w4a16").out
    assert "vllm serve export" in out
    assert re.search(r"w4a16 safetensors .* 2 of 3 +nibbletune\n$", out)
    record = tiny.read_json("export/export.json")
    assert sorted(os.listdir("export")) == sorted([*record["files"], "export.json"])
    assert record["kl"] == record["compressed_tensors"]["kl"] > 1e-5
    assert record["compressed_tensors"]["bytes"] == Path("export/model.safetensors").stat().st_size

    model = as_the_library_reads("export")
    assert tiny.kl(model, load("export").module) < 1e-9
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    for row in ROWS:
        turns = [{"role": "user", "content": row["question"]}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == row["answer"]


@grid(
    "family",
    ["qwen3_moe", "gemma3"],
    rest=["qwen3", "qwen3_5", "mistral3", "gemma4", "smolvlm", "lfm2", "glm4_moe_lite", "nemotron_h"],
)
def test_w4a16_of_todays_families_loads_in_the_library(run, family):
    run.finetune(base_model=zoo.save(family, Path("base"), tiny.chat_tokenizer()), max_steps=1, learning_rate=1e-3)
    run.export(compressed_tensors="w4a16", dtype="float32")
    assert tiny.kl(as_the_library_reads("export"), load("export").module) < 1e-8


def test_what_w4a16_has_no_place_for_is_refused_before_the_merge(run, models):
    narrow = tiny.save_model("narrow", intermediate_size=80)
    for base, cause in ((models("gpt2"), "stored one by one"), (narrow, "widths divide by 32")):
        run.finetune("--overwrite_output_dir", base_model=base, max_steps=1)
        said = run.export(compressed_tensors="w4a16", status=2).err
        assert cause in said
        assert "Merging" not in said


def test_a_long_row_keeps_its_answer(run, monkeypatch):
    monkeypatch.setattr("nibbletune.export.rows._LONGEST_ROW", 8)
    run.finetune(max_steps=1)
    rows = Rows(prepare_export(ExportConfig.of(lora_weights="run")))
    for group in rows.sample(rows.training_set, 100):
        (sequence,) = group.sequences
        assert list(sequence.ids[-8:]) == list(rows.training_set[group.index].sequences[0].ids[-8:])
        assert sequence.trained[-1]


def test_a_score_that_no_flag_asks_for_never_costs_the_export(run, learnt, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setenv("PATH", "")
    with monkeypatch.context() as patch:
        patch.setattr("nibbletune.generation.setup.load_policy", out_of_memory)
        assert "its answers are not scored" in run.export(lora_weights=learnt, gguf="q8_0").err

    run.finetune(data_path=tiny.write_rows("rows.jsonl", tiny.short_sums(8)), val_set_size=2, val_metrics="bleu")
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert "answers are not scored" in run.export(gguf="q8_0", output_dir="other").err


def test_a_runs_record_makes_the_export_download_nothing(run):
    Path("some").mkdir()
    run.finetune(data_path=tiny.write_rows("some/rows.jsonl", tiny.sums(8)), max_steps=1)
    shutil.rmtree("some")
    record = tiny.read_json("run/run.json")
    tiny.edit_json("run/run.json", options=record["options"] | {"data_path": "some/rows"})
    with hub.serving() as served:
        assert "general text alone" in run.export(gguf="q4_0").err
    assert not served.requests
