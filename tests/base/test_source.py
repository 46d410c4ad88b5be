"""Where a base comes from, and how it is loaded."""

from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import tiny
import torch
from hub import in_place_of_the_hub
from policies import CPU, policy_for
from safetensors.torch import load_file, save_file

from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions
from nibbletune.formats.precision import Precision
from nibbletune.io.errors import UsageError
from nibbletune.model.adapter_files import SavedAdapter


@pytest.fixture
def refusing_hub():
    """A server on loopback that answers as the hub does for a model that it will not give. Yields the tokens sent."""
    tokens = []

    class Refusal(BaseHTTPRequestHandler):
        def do_HEAD(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(403 if "/restricted/" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "/restricted/" in self.path else "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with in_place_of_the_hub(Refusal):
        yield tokens


def test_a_gated_model_says_how_to_get_access(run, refusing_hub):
    error = run.finetune(base_model="someone/restricted", use_auth_token="hf_secret", status=2).err
    assert "Accept its terms" in error and "hf_secret" not in error
    assert "Bearer hf_secret" in refusing_hub
    assert "Check the spelling" in run.finetune(base_model="someone/gated-delta", status=2).err


def test_remote_code_runs_only_when_asked(run):
    tiny.save_model("custom")
    config = tiny.read_json("custom/config.json") | {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    tiny.write_rows("custom/config.json", [config])
    Path("custom/code.py").write_text("open('ran', 'w')")
    assert "--trust_remote_code" in run.finetune(base_model="custom", status=2).err
    assert not Path("ran").exists()


def test_falcons_own_linear_layers_are_held_in_four_bits(models):
    layer, stock = policy_for(models("falcon"), 4).model.layers[0], tiny.stock_model(models("falcon")).transformer.h[0]
    frozen = sum(tensor.nbytes for tensor in layer.parameters() if not tensor.requires_grad)
    assert 4 < 8 * frozen / sum(tensor.numel() for tensor in stock.parameters()) < 6
    held, original = layer.mlp.dense_h_to_4h.base_layer.weight, stock.mlp.dense_h_to_4h.weight
    assert 0.05 < (held - original).norm() / original.norm() < 0.12  # NF4's error on normal weights is about 0.09.


def test_layers_spread_over_two_devices_get_their_inputs_there(models):
    """The meta device stands in for a second GPU: mixing it with the CPU fails just as mixing two GPUs does."""
    tiny.stock_adapter(models(), Path("start"))
    saved = SavedAdapter("start", HubOptions())
    model = saved.attach_to(saved.open_base(None), Precision())
    model.load([CPU, torch.device("meta")])
    assert [{p.device.type for p in layer.parameters()} for layer in model.layers] == [{"cpu"}, {"meta"}]
    assert model.module(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False).logits.device.type == "meta"


def compressed(kind, bits, **settings):
    groups = {"group_0": {"weights": {"type": kind, "num_bits": bits}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "unheard_of"}, "upgrade transformers"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "AWQ in the gemv layout"),
        ({"quantization_config": compressed("int", 3, format="pack-quantized")}, "other integers than of 4 bits"),
        ({"quantization_config": {"group_size": 64, "bits": 4}}, "quantized for MLX"),
        ({"quantization": {"group_size": 64, "bits": 8}}, "quantized for MLX"),
        ({"quantization_config": {"w_bit": 4}}, "its config does not name"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "quantized with modelopt"),
        ({"quantization_config": compressed("float", 4, format="nvfp4-pack-quantized")}, "nvfp4-pack-quantized format"),
        ({"compression_config": compressed("float", 8, transform_config={"config_groups": {}})}, "rotated weights"),
    ],
)
def test_a_base_that_we_cannot_train_is_refused_with_the_cause(run, change, message):
    tiny.edit_json(tiny.save_model("base") / "config.json", **change)
    assert message in run.finetune(base_model="base", status=2).err


@pytest.mark.parametrize("scales", [None, torch.ones(3, 5)])
def test_fp8_with_scales_that_do_not_fit_is_refused(run, scales):
    weights, name = load_file(tiny.save_model("base") / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights | ({} if scales is None else {f"{name}_scale": scales}), "base/model.safetensors")
    tiny.edit_json("base/config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    assert f"{name} is in 8 bits" in run.finetune(base_model="base", status=2).err


def test_a_folder_that_is_no_model_is_told_from_an_adapter():
    Path("folder").mkdir()
    with pytest.raises(UsageError, match="Give --base_model a model's folder"):
        ModelSource(Repository("folder", HubOptions()))
    Path("folder/adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="give it to --lora_weights"):
        ModelSource(Repository("folder", HubOptions()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "uses IA3"),
        ({"init_lora_weights": "pissa"}, "uses pissa, which changes the base"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_an_adapter_that_we_cannot_read_is_refused_with_the_cause(run, change, message):
    tiny.stock_adapter(run.model, Path("run"))
    tiny.edit_json("run/adapter_config.json", **change)
    assert message in run.export(status=2).err


def test_an_adapter_that_the_hub_will_not_give_is_named(run, refusing_hub):
    error = run.export(lora_weights="someone/adapter", status=2).err
    assert "someone/adapter is neither a folder nor an adapter on the hub" in error
