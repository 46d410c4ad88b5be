"""general_kl and --general_kl_weight, against the same sums under stock transformers and PEFT."""

import contextlib
import html
import re
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from grids import grid
from policies import first_gradient
from processes import finish

from nibbletune.engine.engine import Engine
from nibbletune.evaluate import general_prompts
from nibbletune.evaluate.answerer import Answerer
from nibbletune.model import adapters

PROMPTS = {"measured": ["Why is it so?", "Add them, please."], "trained": ["What is a fox?", "Jump over it."]}
TOKENS = 5


def ask_little(rank=0, patch=None):
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(general_prompts, "built_in", lambda: PROMPTS)
    patch.setattr(general_prompts, "ANSWER_TOKENS", TOKENS)


@pytest.fixture
def few_prompts(monkeypatch, shortcuts_taken):
    ask_little(patch=monkeypatch)


def stock_kl(start, model, prompts, candidates=32):
    """The mean over the tokens of the starting model's greedy answers."""
    terms = []
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        inputs = tiny.chat_tokenizer().apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = start.generate(**inputs, max_new_tokens=TOKENS)
        answer = slice(inputs["input_ids"].shape[1] - 1, -1)
        p = start(input_ids=ids).logits[0, answer].detach().double().softmax(1)
        q = model(input_ids=ids).logits[0, answer].double().softmax(1)
        top = p.topk(candidates).indices
        p, q = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, keepdim=True)], 1) for x in (p, q))
        terms.append((p * (p / q).log()).sum(1))
    return torch.cat(terms).mean()


def results(folder="run"):
    return tiny.read_json(Path(folder, "run.json"))["results"]


def test_no_prompt_that_measures_is_trained():
    prompts = general_prompts.built_in()
    assert len({*prompts["measured"], *prompts["trained"]}) == len(prompts["measured"]) + len(prompts["trained"])


@grid(("family", "fast"), [("llama", True), ("gemma2", True), ("llama", False)], rest=[("mixtral", True)])
def test_general_kl_is_the_divergence_from_the_start(run, models, few_prompts, family, fast):
    base = models(family)
    options = tiny.FLOAT32 | {"base_model": base, "bits": 16, "fast": fast, "system_prompt": "Add up."}
    if family == "mixtral":
        options["lora_expert_r"] = 0
    run.finetune(**options)
    start, tuned = tiny.stock_model(base), tiny.stock_model(base, adapter="run")
    assert results()["general_kl"] == pytest.approx(stock_kl(start, tuned, PROMPTS["measured"]).item(), rel=1e-3)
    page = html.unescape(Path("run/report.html").read_text())
    assert all(tiny.stock_answer(model, "Why is it so?", tokens=TOKENS) in page for model in (start, tuned))

    run.finetune(**options, lora_weights="run", output_dir="further")
    expected = stock_kl(tuned, tiny.stock_model(base, adapter="further"), PROMPTS["measured"]).item()
    assert results("further")["general_kl"] == pytest.approx(expected, rel=1e-3)
    run.finetune(**options, lora_weights="run", do_train=False, val_set_size=2, output_dir="scored")
    assert results("scored")["general_kl"] == pytest.approx(results()["general_kl"], rel=1e-4)


def test_a_model_that_has_forgotten_is_told_so_and_the_remedy_keeps_it_near(run, few_prompts, monkeypatch):
    monkeypatch.setitem(PROMPTS, "measured", PROMPTS["trained"])  # A random model carries nothing over to others.
    rows = [row | {"answer": "fox"} for row in tiny.sums(20)]
    options = {"max_steps": 20, "data_path": tiny.write_rows("foxes.jsonl", rows)}
    options["base_model"] = tiny.save_model("base", initializer_range=0.3)  # Wide enough to be sure of its answers.
    assert "it now answers" in run.finetune(**options).err
    run.finetune(**options, general_kl_weight=3, output_dir="held")
    assert results("held")["general_kl"] < results()["general_kl"] / 2
    assert "general_kl" not in run.finetune(**options | {"learning_rate": 1e-6, "output_dir": "still"}).err


@pytest.mark.parametrize("extra", [{}, {"fast": False}, {"special_tokens": "<a>"}])
def test_the_penalty_has_the_gradient_of_its_formula(run, few_prompts, extra):
    """In the second step, since it has none at the start."""
    options = tiny.FLOAT32 | extra | {"bits": 16, "max_train_samples": 4, "max_steps": 2, "save_steps": 1}
    options |= {"general_kl_weight": 0.5, "max_grad_norm": 0, "adam_beta1": 0}
    if "special_tokens" in extra:  # A row that the base has, so that it is among the candidates.
        options["special_tokens"] = tiny.stock_answer(tiny.stock_model(run.model), "What is a fox?", tokens=1)
    examples, _ = run.examples(run.data, **options)
    run.finetune(**options)

    model = tiny.stock_model(run.model, adapter="run/checkpoint-1")
    divergence = stock_kl(tiny.stock_model(run.model), model, PROMPTS["trained"])
    loss = tiny.stock_loss(model, examples) + 0.5 * divergence
    loss.backward()
    logged = tiny.metrics()[1]
    assert (logged["loss"], logged["general_kl_in_training"]) == pytest.approx((loss.item(), divergence.item()), 1e-3)
    ours = {key: value / 10 for key, value in first_gradient(step=2).items()}
    theirs = {key: parameter.grad for key, parameter in adapters.parameters(model.base_model.model).items()}
    assert tiny.distance(ours, theirs) < 1e-3


def test_a_run_with_the_penalty_resumes_bit_for_bit(run, few_prompts):
    options = {"general_kl_weight": 1, "max_steps": 4, "save_steps": 2}
    run.finetune(**options)
    run.finetune(**options, resume_from_checkpoint="run/checkpoint-2", output_dir="resumed")
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter()) == 0
    assert results("resumed")["general_kl"] == results()["general_kl"]


@grid(("ranks", "fsdp"), [(3, True)], rest=[(2, False)])
def test_ranks_agree_even_where_one_has_no_prompt(run, few_prompts, ranks, fsdp):
    options = tiny.FLOAT32 | {"base_model": run.model, "data_path": run.data, "output_dir": "run", "val_set_size": 0}
    options |= {"general_kl_weight": 1, "max_steps": 3, "batch_size": 4, "learning_rate": 1e-3}
    finish(ranks, options | {"fsdp": fsdp, "ddp_timeout": 60}, ask_little)
    run.finetune(**options | {"output_dir": "alone"})
    assert tiny.distance(tiny.adapter(), tiny.adapter("alone")) < 1e-3
    assert results()["general_kl"] == pytest.approx(results("alone")["general_kl"], rel=1e-3)


@pytest.mark.parametrize(("metric", "held_out_prompts"), [("exact_match", 5), ("none", 3)])
def test_held_out_and_general_prompts_share_a_batch_and_get_the_answers_of_their_own(
    run, few_prompts, monkeypatch, metric, held_out_prompts
):
    def train(folder):
        with mock.patch.object(Engine, "sample", autospec=True, side_effect=Engine.sample) as sample:
            run.finetune(output_dir=folder, data_path=data, val_set_size=5, val_metrics=metric, **tiny.FLOAT32)
        tables = re.findall("<table.*?</table>", Path(folder, "report.html").read_text(), re.DOTALL)
        answers = [table for table in tables if "Before" in table and "loss" not in table]
        return [len(call.args[1]) for call in sample.call_args_list], answers

    data = tiny.write_rows("short.jsonl", tiny.short_sums(40))
    batches, together = train("together")
    assert batches == [held_out_prompts + 2] * 2
    monkeypatch.setattr(Answerer, "in_advance", lambda *arguments: contextlib.nullcontext())
    batches, apart = train("apart")
    assert batches == [2, held_out_prompts, held_out_prompts, 2]
    assert len(together) == 2 and together == apart
    assert results("together")["general_kl"] == pytest.approx(results("apart")["general_kl"], rel=1e-4)


def test_general_prompts_take_no_slots_beside_long_held_out_rows(run, few_prompts):
    base = tiny.save_model("base", max_position_embeddings=1024)
    rows = [{"question": f"{n}" * 600, "answer": "."} for n in range(6)]
    with mock.patch.object(Engine, "sample", autospec=True, side_effect=Engine.sample) as sample:
        run.finetune(base_model=base, data_path=tiny.write_rows("long.jsonl", rows), val_set_size=3, max_steps=1)
    assert [len(call.args[1]) for call in sample.call_args_list] == [3, 2] * 2
