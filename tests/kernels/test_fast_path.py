"""The fast path gives the loss and the gradient of stock transformers and PEFT, and says which parts it used."""

from itertools import product

import numpy as np
import pytest
import tiny
import torch
from grids import grid
from policies import EVERYTHING, PACKED, compare_first_step, policy_for, random_groups
from tiny import FLOAT32
from torch.utils._python_dispatch import TorchDispatchMode

from nibbletune.data import packing
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.formats import layers
from nibbletune.kernels import attention, cpu_attention, fused_lora, fused_norm, loss
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.plan import MemoryPlan
from nibbletune.model.tables import NarrowHead

UNPACKED = PACKED - {"packing", "shared prefixes"}
PATHS = {
    **dict.fromkeys(("llama", "llama_tied", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "granite"), EVERYTHING),
    **dict.fromkeys(("phi3", "mixtral"), PACKED | {"fused norms", "fused rotary"}),
    **dict.fromkeys(("phi", "gpt_neox", "falcon"), PACKED | {"fused rotary"}),
    "gpt2": PACKED,
    **dict.fromkeys(("bloom", "falcon_alibi"), UNPACKED),
    "lfm2": PACKED | {"fused norms", "fused rotary"},
}


@pytest.mark.selfcheck
@grid("family", ["llama_tied", "mistral", "gemma2", "phi3", "gpt_neox", "gpt2", "bloom", "lfm2"], rest=PATHS)
def test_each_family_matches_stock_on_the_expected_path(run, family):
    # transformers leaves Falcon's layers and all experts unquantized, and we do not.
    bits = 16 if family.startswith(("falcon", "mixtral")) else 4
    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]} if family == "mixtral" else {}
    base = tiny.save_model("base", family, dtype=torch.bfloat16)  # As real checkpoints are.
    path, outcome = compare_first_step(run, base, bits, adapter_settings=targets)
    assert path == PATHS[family]
    assert ("runs without packing" in outcome.err) == ("packing" not in path)


@pytest.mark.selfcheck
@grid(
    ("family", "settings"),
    [("llama", {"use_dora": True}), ("gpt2", {"bias": "all"}), ("llama", {"trainable_token_indices": [1, 2]})],
    rest=product(
        ["llama", "gpt2"],
        [{"use_dora": True}, {"use_rslora": True}, {"bias": "all"}, {"trainable_token_indices": [1, 2]}],
    ),
)
def test_adapter_variants_match_stock(run, models, family, settings):
    assert compare_first_step(run, models(family), 16, adapter_settings=settings)[0] >= PACKED


@pytest.mark.parametrize("options", [{"quant_type": "fp4"}, {"double_quant": False}])
def test_other_four_bit_settings_match_stock(run, options):
    examples, _ = run.examples(run.data)
    run.finetune(max_steps=1, batch_size=40, **options, **FLOAT32)
    expected = tiny.stock_loss(tiny.stock_model(run.model, 4, **options), examples).item()
    assert tiny.metrics()[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(tiny.stock_loss(tiny.stock_model(run.model, 4), examples).item(), rel=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_four_bit_layers_whose_width_is_no_multiple_of_a_block(run, fast):
    base, (examples, _) = tiny.save_model("base", hidden_size=96, intermediate_size=160), run.examples(run.data)
    run.finetune(base_model=base, max_steps=1, batch_size=40, fast=fast, **FLOAT32)
    expected = tiny.stock_loss(tiny.rounded_to_nf4(base), examples).item()
    assert tiny.metrics()[0]["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.selfcheck
@pytest.mark.parametrize("options", [{"fast": False}, {"micro_batch_size": 1}, {"gradient_checkpointing": True}])
def test_the_gradient_does_not_depend_on_how_a_step_is_split(run, options):
    assert compare_first_step(run, run.model, 4, **options)[0] == (EVERYTHING if options.get("fast", True) else set())


@grid(
    ("family", "train_on_inputs"),
    [("llama", True), ("mistral", False)],
    rest=product(["llama", "mistral", "gemma2"], [False, True]),
)
def test_several_shared_prefixes_in_one_step(run, models, family, train_on_inputs):
    systems = ["Add the numbers. " * 9, "Add the numbers. " * 4 + "Think it over. " * 5, "No"]
    rows = [row | {"system": systems[index % 3]} for index, row in enumerate(tiny.sums(11))]
    data = tiny.write_rows("data.jsonl", [*rows, rows[0]])
    compare_first_step(run, models(family), 4, data, train_on_inputs=train_on_inputs)


def test_changing_one_packed_example_leaves_the_others_alone(models):
    policy, groups = policy_for(models()), random_groups(6, prefix=10)
    ((ids, trained, _),) = groups[0].sequences
    changed = Group(TokenSequence(np.concatenate([ids[:11], ids[11:][::-1]]), trained))
    (first,), (second,) = policy.batches(groups, 4096), policy.batches([changed, *groups[1:]], 4096)
    before, after, others = policy.logprobs(first).values, policy.logprobs(second).values, first.group_of_label != 0
    assert torch.equal(before[others], after[others])
    assert not torch.equal(before[~others], after[~others])


def test_attention_cost_is_linear_in_the_number_of_examples():
    def scores(count):
        (batch,) = packing.pack(random_groups(count, prefix=30), 10**6)
        blocks = attention._blocks(attention.Layout(batch.reach, batch.positions, batch.starts), torch.empty(0))
        return np.dot(blocks.query_sizes, blocks.key_sizes)

    assert scores(800) < 9 * scores(100)


def saved_for_backward(policy, groups):
    (batch,), saved = policy.batches(groups, 10**6), {}
    frozen = {parameter.untyped_storage().data_ptr() for parameter in policy.module.parameters()}

    def note(tensor):
        if (address := tensor.untyped_storage().data_ptr()) not in frozen:
            saved[address] = tensor
        return tensor

    policy.module.train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.logprobs(batch)
    return list(saved.values())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_dropout": 0.1}, {"lora_dropout": 0.1, "use_dora": True}, {"target_modules": ["q_proj"]}]
)
def test_no_dequantized_weight_is_kept_for_the_backward_pass(models, bits, settings):
    saved = saved_for_backward(policy_for(models(), bits, **settings), random_groups(3))
    assert saved
    assert not {tuple(sorted(tensor.shape)) for tensor in saved} & {(64, 64), (32, 64), (64, 128)}


def test_the_fast_path_and_checkpointing_each_save_memory(models):
    policy, groups = policy_for(models()), random_groups(8)

    def kept():
        return sum(tensor.untyped_storage().nbytes() for tensor in saved_for_backward(policy, groups))

    fast = kept()
    policy.apply_plan(MemoryPlan(0, 2))
    assert kept() < 0.3 * fast
    policy.apply_plan(MemoryPlan(0, 0))
    policy.fast_path.use(())
    assert fast < 0.6 * kept()


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_the_loss_never_holds_a_tokens_by_vocabulary_tensor():
    head, hidden = torch.nn.Linear(16, 50_000).requires_grad_(False), torch.randn(300, 16, requires_grad=True)
    labels = torch.randint(50_000, (300,))
    labels[:100] = head(hidden)[:100].argmax(1)

    with Sizes() as sizes:
        logprobs, correct = loss.label_logprobs(hidden, head, labels, loss.LogitTransform(1, None), 1000)
        (gradient,) = torch.autograd.grad(logprobs.sum(), hidden)
    expected = -torch.nn.functional.cross_entropy(head(hidden), labels, reduction="none")
    assert sizes.largest < 300 * 50_000 / 10
    assert torch.equal(correct, head(hidden).argmax(1) == labels)
    torch.testing.assert_close(logprobs, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), hidden)[0])


def test_a_narrow_head_is_never_widened_whole(monkeypatch):
    monkeypatch.setattr(layers, "PIECE_BYTES", 100 * 16 * 4)
    head = NarrowHead(16, 950, dtype=torch.bfloat16).requires_grad_(False)
    hidden = torch.randn(2, 3, 16, requires_grad=True)
    with Sizes() as sizes:
        logits = head(hidden)
        gradient = torch.autograd.grad(logits.sin().sum(), hidden)
    expected = torch.nn.functional.linear(hidden, head.weight.float(), head.bias.float())
    assert sizes.largest == logits.numel()
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sin().sum(), hidden), rtol=1e-4, atol=1e-4)


class FixedDropout(torch.nn.Module):
    def __init__(self, kept, p):
        super().__init__()
        self.kept, self.p = kept, p

    def forward(self, x):
        return x * self.kept / (1 - self.p)


@pytest.mark.parametrize("use_dora", [False, True])
def test_fused_dropout_is_pefts_dropout_given_the_same_mask(models, use_dora):
    attention = policy_for(models(), lora_dropout=0.3, use_dora=use_dora).model.layers[0].self_attn.train()
    layer = attention.q_proj
    x, inputs = torch.randn(9, 64, requires_grad=True), [p for p in layer.parameters() if p.requires_grad]
    torch.manual_seed(0)
    layer.lora_dropout["default"] = FixedDropout(torch.empty(9, 64, dtype=torch.bool).bernoulli_(0.7), 0.3)
    torch.manual_seed(0)
    fused, stock = fused_lora.forwards(attention, torch.float32)[layer](x), type(layer).forward(layer, x)
    torch.testing.assert_close(fused, stock)
    fused.square().sum().backward()
    for leaf, theirs in zip([x, *inputs], torch.autograd.grad(stock.square().sum(), [x, *inputs]), strict=True):
        torch.testing.assert_close(leaf.grad, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.selfcheck
def test_a_part_with_a_wrong_gradient_is_turned_off_with_a_notice(run, monkeypatch):
    monkeypatch.setattr(fused_norm._RMSNorm, "backward", lambda ctx, dy: (dy, None, None, None))
    path, outcome = compare_first_step(run, run.model, 4)
    assert path == EVERYTHING - {"fused norms"}
    assert "runs without fused norms" in outcome.err


@pytest.mark.selfcheck
def test_an_unknown_logit_transform_turns_the_tiled_loss_off(run, models, monkeypatch):
    monkeypatch.setattr(loss.LogitTransform, "of", lambda config: loss.LogitTransform(1, None))
    assert compare_first_step(run, models("granite"), 4)[0] == EVERYTHING - {"tiled loss"}


@pytest.mark.parametrize("family", ["llama", "llama_tied", "gemma3"])
def test_trained_tokens_match_peft_and_copy_no_table(models, family):
    policy, ids = policy_for(models(family), 16, trainable_token_indices=[7, 5]), torch.tensor([[5, 6, 7, 5]])
    table = policy.module.get_input_embeddings().token_adapter.base_layer.weight
    with Sizes() as sizes:
        policy.logprobs(policy.batches(random_groups(1), 64)[0]).values.sum().backward()
        with policy.inference_mode():
            logits = policy.module(input_ids=ids).logits
    assert sizes.largest < table.numel()
    torch.testing.assert_close(logits, tiny.stock_model(models(family), adapter="start")(input_ids=ids).logits)


@pytest.mark.parametrize(("family", "skipped"), [("llama", 1), ("gemma2", 0)])
def test_recomputing_a_layer_skips_the_last_product_unless_a_norm_needs_it(models, monkeypatch, family, skipped):
    policy, add, calls = policy_for(models(family)), fused_lora.Projections.add_frozen_products, []
    monkeypatch.setattr(fused_lora.Projections, "add_frozen_products", lambda *both: calls.append(add(*both)))
    policy.fast_path.use(policy.fast_path.enabled - {Optimization.LAST_LAYER})
    policy.apply_plan(MemoryPlan(0, 2))
    total = policy.logprobs(policy.batches(random_groups(2), 4096)[0]).values.sum()
    assert len(calls) == 2 * 4  # Queries, keys and values go together, and so do the gate and its partner.
    total.backward()
    assert len(calls) == 2 * (4 + 4 - skipped)


def test_siblings_that_get_different_inputs_each_use_their_own(models):
    attention = policy_for(models()).model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj, attention.k_proj, attention.v_proj):
        x = torch.randn(1, 5, 64)
        torch.testing.assert_close(layer(x), type(layer).forward(layer, x))


@pytest.mark.parametrize(("prefix", "lengths"), [(0, [1100, 300, 7]), (150, [230, 20, 20, 97])])
def test_tiled_attention_is_each_examples_own(prefix, lengths):
    rows = [np.r_[np.zeros(prefix), np.full(length, number)] for number, length in enumerate(lengths, 1)]
    (batch,) = packing.pack([Group(TokenSequence(ids.astype(np.int32), ids > 0)) for ids in rows], 10**6)
    (ids,) = torch.from_numpy(batch.input_ids)
    inputs = [torch.randn(1, heads, len(ids), 8, requires_grad=True) for heads in (4, 2, 2)]
    layout = attention.Layout(batch.reach, batch.positions, batch.starts)
    ours = cpu_attention.tiled(layout, *inputs, attention.Scoring(0.3, None, None))

    visible = ((ids[:, None] == ids) | (ids == 0)).tril()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(ours, expected.transpose(1, 2))
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (ours, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_last_feed_forward_sees_only_the_tokens_that_predict_a_label(models):
    policy, tokens = policy_for(models()), []
    for layer in policy.model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0])))
    (batch,) = policy.batches(random_groups(1, prefix=30), 4096)
    policy.logprobs(batch)
    assert tokens == [batch.input_ids.size, batch.input_ids.size - 30]
