"""The sampler, against transformers' own forward pass and its own `generate`."""

from collections import Counter
from pathlib import Path

import numpy as np
import pretend_cuda
import pytest
import tiny
import torch
import zoo
from grids import grid
from policies import base_policy, policy_for
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nibbletune.engine import sampler_check, verdicts
from nibbletune.formats import layers
from nibbletune.kernels import tiles
from nibbletune.memory.kv_cache import Footprint
from nibbletune.sampling import batching, cpu_layers, cpu_products, decode, drafts, linears, padded, spans
from nibbletune.sampling.requests import Capacity, Request, SamplingSettings
from nibbletune.sampling.sampler import OwnLoop

ROOMY = Capacity(rows=4, prompt_tokens=3072, spare_bytes=2**30, copy_bytes=2**30)
TIGHT = Capacity(rows=3, prompt_tokens=7, spare_bytes=2**30, copy_bytes=0)
STOP_IDS = range(3, 40)  # So that rows end at different steps.


def tree_of_requests(max_new_tokens=9):
    """Two system prompts, groups of equal prompts, one prompt inside another, and some that stand alone."""
    chance = np.random.default_rng(0)
    first, second, question, *tails = (chance.integers(3, 300, size).tolist() for size in (41, 17, 12, 1, 2, 5, 30))
    prompts = [first + question] * 3 + [first + tail for tail in tails] + [second + tail for tail in tails[1:]]
    prompts += [first, first[:20], *tails]
    return [Request(prompts[index], max_new_tokens, seed=index) for index in chance.permutation(len(prompts)).tolist()]


@pytest.fixture(autouse=True)
def no_kept_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def checked(policy):
    policy.own_loop = sampler_check.fastest_loop(policy, tiny.chat_tokenizer())
    return policy


def sample(policy, requests, capacity=ROOMY, **settings):
    return policy.sample(requests, SamplingSettings(STOP_IDS, **settings), capacity, lambda *ended: None)


@torch.no_grad()
def stock_logprobs(model, request, completion, temperature=1.0):
    logits = model(input_ids=torch.tensor([request.ids + completion.ids]), use_cache=False).logits
    return (logits[0, len(request.ids) - 1 : -1] / temperature).log_softmax(1)


def assert_greedy_as_stock(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        best = stock_logprobs(model, request, completion).max(1)
        assert completion.ids == best.indices.tolist()
        assert completion.logprobs == pytest.approx(best.values.tolist(), abs=2e-4)
        assert not set(completion.ids[:-1]) & set(STOP_IDS)
        assert (completion.ids[-1] in STOP_IDS) == (completion.finish_reason == "stop")
        assert completion.finish_reason == "stop" or len(completion.ids) == request.max_new_tokens


WITHOUT_OWN_LOOP = {"falcon_alibi", "bloom", "qwen4_moe"}


@grid("family", ["llama", "gemma2", "gpt2", "lfm2", "bloom"], rest=sorted(tiny.FAMILIES.keys() - {"mixtral"}))
def test_greedy_answers_are_those_of_transformers(models, family, capsys):
    policy = checked(policy_for(models(family), bits=16))
    assert (policy.own_loop is None) == (family in WITHOUT_OWN_LOOP) == ("own loop" in capsys.readouterr().err)
    model, requests = tiny.stock_model(models(family), 16, "start"), tree_of_requests()
    for capacity in (ROOMY, TIGHT):
        assert_greedy_as_stock(model, requests, sample(policy, requests, capacity))


@grid("family", ["qwen3_5", "nemotron_h", "gemma4", "gpt_oss"], rest=zoo.FAMILIES)
def test_so_are_those_of_hybrids_mixtures_and_models_with_towers(family):
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    policy = checked(base_policy(base))
    assert (policy.own_loop is None) == (family in WITHOUT_OWN_LOOP)
    requests = tree_of_requests()
    model = zoo.stock(base, 4)
    if policy.own_loop:
        assert_greedy_as_stock(model, requests, sample(policy, requests, TIGHT._replace(prompt_tokens=23)))
        return
    # How an indexer breaks a tie depends on the length of its row. So both sides answer each prompt alone.
    for request, completion in zip(requests, sample(policy, requests, TIGHT._replace(rows=1)), strict=True):
        limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(STOP_IDS)}
        stock = model.generate(torch.tensor([request.ids]), **limits, output_logits=True, return_dict_in_generate=True)
        best = torch.cat(stock.logits).log_softmax(1).max(1)
        assert completion.ids == best.indices.tolist()
        assert completion.logprobs == pytest.approx(best.values.tolist(), abs=2e-4)


@grid(
    "settings",
    [{}, {"use_dora": True, "bias": "all"}, {"trainable_token_indices": list(range(3, 300))}],
    rest=[{"use_rslora": True}, {"target_modules": ["q_proj", "lm_head"]}],
)
def test_every_kind_of_adapter_counts_with_copies_of_the_weights_and_without(models, monkeypatch, settings):
    monkeypatch.setattr(layers, "PIECE_BYTES", 10_000)  # So that a tiny weight has several.
    policy = policy_for(models("qwen2"), **settings)
    policy.fast_path.use(())  # As in generate.py.
    checked(policy)
    model, requests = tiny.stock_model(models("qwen2"), 4, "start"), tree_of_requests()
    assert policy.own_loop
    for capacity in (ROOMY, TIGHT):
        assert_greedy_as_stock(model, requests, sample(policy, requests, capacity))
    with policy.adapter_off(), model.disable_adapter():
        assert_greedy_as_stock(model, requests, sample(policy, requests))


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize("outputs", [96, 50])
def test_a_cpus_products_are_torchs(monkeypatch, is_intel, outputs):
    monkeypatch.setattr(cpu_products, "_is_mkl_at_home", lambda: is_intel)
    weight, x = torch.randn(outputs, 20), torch.randn(3, 5, 20)
    if not cpu_products.are_available(x.dtype, x.device):
        pytest.skip("this build of torch has no oneDNN")
    torch.testing.assert_close(cpu_products.prepared(weight)(x), x @ weight.T)


def test_a_cpu_gets_its_own_norms_and_rotations_but_not_for_a_norm_that_only_looks_plain(models):
    class CentredRMSNorm(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x - x[..., :1] + 1)

    layer = tiny.stock_model(models("llama")).model.layers[0]
    replaced = cpu_layers.forwards([*layer.modules(), CentredRMSNorm(8)])
    assert replaced.keys() == {layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn}


def test_a_shared_prompt_is_read_once_and_rows_leave_and_join(models):
    policy = checked(policy_for(models()))
    system = list(range(50, 150))
    requests = [Request([*system, 200 + row, 7], tokens) for row, tokens in enumerate([9, 2, 2, 2, 2, 2])]
    shapes, heads = [], []
    policy.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    policy.module.get_output_embeddings().register_forward_hook(lambda _, x, y: heads.append(y.shape[1]))
    policy.sample(requests, SamplingSettings(stop_ids=()), ROOMY._replace(rows=3), lambda *ended: None)
    assert shapes == [(1, 103), *[(3, 1)] * 2, (1, 2), *[(3, 1)] * 2, (1, 1), *[(2, 1)] * 2, *[(1, 1)] * 3]
    assert set(heads) == {1}


def test_each_shared_token_is_in_one_span():
    requests = tree_of_requests()
    leaves = spans.leaves([request.ids for request in requests])
    for request, leaf in zip(requests, leaves, strict=True):
        assert np.concatenate([span.ids for span in (*leaf.ancestors(), leaf)]).tolist() == request.ids[:-1]
    assert sorted(len(span.ids) for span in spans.shared_by(leaves)) == [12, 17, 19, 21]


def test_a_cache_grows_with_its_answers_and_holds_no_more_rows_than_fit(models, monkeypatch):
    policy, caches = checked(policy_for(models())), []
    complete = batching.ContinuousBatch.complete
    monkeypatch.setattr(batching.ContinuousBatch, "complete", lambda *a: caches.append(a[0].cache) or complete(*a))
    assert policy.own_loop.footprint.per_token == 2 * 2 * 32 * 4  # Layers, keys and values, their width, float32.
    requests = [Request([5 + row], 1000) for row in range(4)]
    settings = SamplingSettings(stop_ids=(), stop_check=lambda request, ids: len(ids) == 70)
    completions = policy.sample(requests, settings, ROOMY._replace(spare_bytes=2500 * 512), lambda *ended: None)
    assert (caches[0].slots, caches[0].own_room) == (2, 128)
    expected = stock_logprobs(tiny.stock_model(models(), 4, "start"), requests[3], completions[3])
    assert completions[3].ids == expected.argmax(1).tolist()


@pytest.mark.parametrize(("count", "length", "spare_bytes"), [(24, 120, 4 << 20), (2, 480, 3 << 20)])
def test_reading_prompts_beside_a_full_cache_stays_within_the_spare_memory(count, length, spare_bytes):
    base = tiny.save_model("base", num_hidden_layers=12, max_position_embeddings=512)
    requests = [Request(ids, 2) for ids in np.random.default_rng(0).integers(3, 300, (count, length)).tolist()]
    with pretend_cuda.cards(memory=2**30) as cuda:
        policy = base_policy(base, "cuda")
        policy.own_loop = OwnLoop(replays=False, footprint=Footprint(per_token=12 * 2 * 32 * 4, per_row=0))
        weights = cuda.ledger.peak = cuda.ledger.held
        tight = sample(policy, requests, Capacity(32, 1024, spare_bytes, copy_bytes=0))
        assert 0.5 * spare_bytes < cuda.ledger.peak - weights <= spare_bytes
    assert_greedy_as_stock(tiny.stock_model(base, 4), requests, tight)


def test_only_prompts_that_no_cache_could_hold_go_to_transformers_and_each_alone(models, monkeypatch):
    policy, batches = checked(policy_for(models())), []
    generate = padded.PaddedBatches._generate
    monkeypatch.setattr(padded.PaddedBatches, "_generate", lambda *a: batches.append(len(a[1])) or generate(*a))
    requests = [Request([5 + row] * length, 2) for row, length in enumerate([40, 200, 90, 210])]
    completions = sample(policy, requests, ROOMY._replace(spare_bytes=100 * policy.own_loop.footprint.per_token))
    assert batches == [1, 1]
    assert_greedy_as_stock(tiny.stock_model(models(), 4, "start"), requests, completions)


@pytest.mark.parametrize("sizes", [{"num_hidden_layers": 12}, {"intermediate_size": 1024}])
def test_transformers_loop_takes_fewer_rows_at_once_where_memory_is_short(sizes):
    base = tiny.save_model("base", max_position_embeddings=512, **sizes)
    requests = [Request(ids, 2) for ids in np.random.default_rng(0).integers(3, 300, (24, 120)).tolist()]
    spare_bytes = 4 << 20
    with pretend_cuda.cards(memory=2**30) as cuda:
        policy = base_policy(base, "cuda")
        weights = cuda.ledger.peak = cuda.ledger.held
        tight = sample(policy, requests, Capacity(32, 1024, spare_bytes, copy_bytes=0))
        assert not policy.own_loop and 0.25 * spare_bytes < cuda.ledger.peak - weights <= spare_bytes
    assert_greedy_as_stock(tiny.stock_model(base, 4), requests, tight)


def test_a_window_saves_no_memory_on_prompts_that_are_read_at_once(monkeypatch):
    monkeypatch.setitem(tiles.TILE_TOKENS, "cuda", 128)
    layer_types = [*["sliding_attention"] * 23, "full_attention"]
    sizes = {"num_hidden_layers": 24, "num_key_value_heads": 4, "sliding_window": 8}
    base = tiny.save_model("base", "gemma3", layer_types=layer_types, **sizes)
    requests = [Request(ids, 2) for ids in np.random.default_rng(0).integers(3, 300, (24, 120)).tolist()]
    spare_bytes = 16 << 20
    with pretend_cuda.cards(memory=2**30) as cuda:
        policy = base_policy(base, "cuda")
        weights = cuda.ledger.peak = cuda.ledger.held
        sample(policy, requests, Capacity(32, 1024, spare_bytes, copy_bytes=0))
        assert 0.5 * spare_bytes < cuda.ledger.peak - weights <= spare_bytes


def test_prompts_that_fill_the_context_do_not_break_up_the_short_ones_around_them(monkeypatch):
    policy, batches = base_policy(tiny.save_model("base", max_position_embeddings=128), "cpu"), []
    generate = padded.PaddedBatches._generate
    monkeypatch.setattr(padded.PaddedBatches, "_generate", lambda *a: batches.append(len(a[1])) or generate(*a))
    sample(policy, [Request([5] * length, 4) for length in [10, 126] * 4], ROOMY._replace(rows=8))
    assert batches == [4, 4]


@grid("family", ["qwen3_5"], rest=["nemotron_h", "lfm2", "qwen3"])
def test_a_plan_expects_the_cache_that_the_sampler_measures(family):
    policy = checked(base_policy(zoo.save(family, Path("base"), tiny.chat_tokenizer()), "cpu"))
    assert Footprint.expected(policy.model.anatomy, policy.model.precision.dtype) == policy.own_loop.footprint


@pytest.mark.parametrize("settings", [{}, {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}])
def test_a_sample_is_fixed_by_its_seed_whatever_the_batch_and_the_loop(models, settings):
    policy = checked(policy_for(models()))
    requests = [request._replace(top_logprobs=request.seed % 4) for request in tree_of_requests()]
    settings = settings | {"temperature": 0.7}
    together = sample(policy, requests, **settings)
    alone = [sample(policy, [request], TIGHT, **settings)[0] for request in requests]
    policy.own_loop = None
    theirs = sample(policy, requests, **settings)
    assert [each.ids for each in together] == [each.ids for each in alone] == [each.ids for each in theirs]
    assert {each.finish_reason for each in together} == {"stop", "length"}
    assert len({tuple(each.ids) for each in together}) == len(requests)  # Equal prompts have other seeds.

    model = tiny.stock_model(models(), 4, "start")
    for request, completion in zip(requests * 2, together + theirs, strict=True):
        expected = stock_logprobs(model, request, completion, temperature=0.7)
        of_sampled = expected.gather(1, torch.tensor(completion.ids)[:, None])[:, 0]
        assert completion.logprobs == pytest.approx(of_sampled.tolist(), abs=2e-4)
        assert completion.likeliest.ids.tolist() == expected.topk(request.top_logprobs).indices.tolist()


@pytest.mark.parametrize(("settings", "kept"), [({}, 6), ({"top_k": 3}, 3), ({"top_p": 0.5}, 2)])
def test_tokens_are_drawn_as_often_as_the_softmax_says(settings, kept):
    tokens = [700, 3, 255, 256, 4, 999]  # In several blocks of the vocabulary, the last of which is not whole.
    chances = torch.tensor([0.35, 0.25, 0.15, 0.12, 0.08, 0.05])
    logits = torch.full((1000,), -torch.inf).index_put_((torch.tensor(tokens),), 2 * chances.log())
    rows = [drafts.Draft(seed, Request([1], 2, seed)) for seed in range(4000)]
    drawn = drafts.extend(rows, logits.expand(4000, -1), SamplingSettings((), temperature=2.0, **settings))
    counts = Counter(drawn.tolist())
    assert counts.keys() == set(tokens[:kept])
    shares = [counts[token] / 4000 for token in tokens[:kept]]
    assert shares == pytest.approx((chances[:kept] / chances[:kept].sum()).tolist(), abs=0.024)  # Three deviations.


def test_copies_stay_within_their_room(models, monkeypatch):
    policy = checked(policy_for(models()))
    copied, merged_weight = [], linears._Linear.merged_weight
    monkeypatch.setattr(linears._Linear, "merged_weight", lambda layer: copied.append(layer) or merged_weight(layer))
    for room, count in ((0, 0), (64 * 64 * 4 + 32 * 64 * 4, 2), (2**30, 14)):
        copied.clear()
        sample(policy, tree_of_requests(), ROOMY._replace(copy_bytes=room))
        assert len(copied) == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_finds_a_planted_fault(models, monkeypatch, capsys, dtype):
    policy = policy_for(models(), dtype=dtype)
    assert checked(policy).own_loop
    by_row = decode._by_row
    monkeypatch.setattr(decode, "_by_row", lambda x, rows: by_row(x, rows).flip(1))  # Mixes up the key heads.
    assert checked(policy).own_loop  # The verdict was kept,
    monkeypatch.setattr(verdicts, "_libraries", lambda: ["torch 99"])
    assert checked(policy).own_loop is None  # until something changed.
    assert "our log-probabilities differ from the model's own" in capsys.readouterr().err


@grid("family", ["gemma3", "lfm2"], rest=["llama", "gemma2"])
def test_a_gpu_replays_its_steps_as_graphs(models, pretend, family):
    cuda = pretend()
    policy = checked(base_policy(models(family), "cuda:0"))
    assert policy.own_loop.replays
    requests, cuda.replays = [*tree_of_requests(), Request(list(range(50, 110)), 30)], 0
    completions = sample(policy, requests)
    assert cuda.replays > 20
    assert_greedy_as_stock(tiny.stock_model(models(family), 4), requests, completions)


def test_a_step_that_cannot_be_captured_runs_kernel_by_kernel(models, pretend, capsys):
    pretend()
    policy = base_policy(models(), "cuda:0")
    policy.model.layers[1].register_forward_pre_hook(lambda _, inputs: inputs[0].sum().item() and None)
    assert checked(policy).own_loop.replays is False
    assert "no CUDA graphs" in capsys.readouterr().err
