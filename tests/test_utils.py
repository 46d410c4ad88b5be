"""The helpers in utils.py."""

import types

import tiny
import torch

import utils


def test_resizing_starts_new_rows_at_the_mean(models):
    model, tokenizer = tiny.stock_model(models()), tiny.byte_level()
    means = [table.weight.mean(0) for table in (model.model.embed_tokens, model.lm_head)]
    utils.smart_tokenizer_and_embedding_resize({"pad_token": "[PAD]"}, tokenizer, model)
    for table, mean in zip((model.model.embed_tokens, model.lm_head), means, strict=True):
        assert len(table.weight) == len(tokenizer)
        torch.testing.assert_close(table.weight[tokenizer.pad_token_id], mean)


def test_packed_weights_are_counted_at_their_true_size(models, capsys):
    trainable, total = tiny.stock_adapter(models(), "adapter").get_nb_trainable_parameters()
    utils.print_trainable_parameters(types.SimpleNamespace(bits=4), tiny.stock_model(models(), 4, "adapter"))
    assert f"trainable params: {trainable} || all params: {total} " in capsys.readouterr().out


def test_the_small_helpers():
    assert [utils.str_or_bool(word) for word in ("True", "no", "hf_abc", False)] == [True, False, "hf_abc", False]
    head, x = torch.nn.Linear(2, 2).bfloat16(), torch.ones(2).bfloat16()
    assert utils.CastOutputToFloat(head)(x).dtype == torch.float32 and torch.equal(
        utils.CastOutputToFloat(head)(x), head(x)
    )
