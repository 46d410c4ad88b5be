"""The families that we write and read, and their settings in GGUF's terms. llama.cpp has the rest of each built in."""

from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nibbletune.io import console

ARCHITECTURES = {  # By the type of the text model.
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "ministral3": MODEL_ARCH.MISTRAL3,
    "smollm3": MODEL_ARCH.SMOLLM3,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": MODEL_ARCH.QWEN35MOE,
}
_ROPE_TYPES = ("default", "linear")  # What llama.cpp has for every family,
_FAMILY_ROPE_TYPES = {MODEL_ARCH.LLAMA: "llama3", MODEL_ARCH.MISTRAL3: "yarn"}  # and for one alone.
_GEMMA_PERIOD = 6  # Of its layers with full attention.
GEMMA_27B_LAYERS = 62
_SMOLLM3_PERIOD = 4  # Of its layers with no rotary positions.


class Unsupported(Exception):
    """What we can neither write as GGUF nor read from it."""


class Family:
    """A model's architecture and settings as llama.cpp knows them. Creating one may raise Unsupported."""

    def __init__(self, config: Any) -> None:
        """`config` is the text model's."""
        if config.model_type not in ARCHITECTURES:
            raise Unsupported(f"{config.model_type} models")
        self.config = config
        self.architecture = ARCHITECTURES[config.model_type]
        self.name = gguf.MODEL_ARCH_NAMES[self.architecture]
        self.is_gemma = self.architecture == MODEL_ARCH.GEMMA3
        self.has_delta_net = self.architecture in (MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE)
        self.has_experts = self.architecture in (MODEL_ARCH.QWEN3MOE, MODEL_ARCH.QWEN35MOE)
        self.rotates_neighbours = self.architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.MISTRAL3, MODEL_ARCH.SMOLLM3)
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        for feature, is_present in self._unsupported_features().items():
            if is_present:
                raise Unsupported(f"a {config.model_type} model with {feature}")

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_context_length(self._context_length())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if getattr(config, "intermediate_size", None):
            writer.add_feed_forward_length(config.intermediate_size)
        self._write_rope(writer)
        if self.is_gemma:
            self._write_gemma(writer)
        if self.has_delta_net:
            self._write_delta_net(writer)
        if self.has_experts:
            self._write_experts(writer)

    def rope_factors(self) -> np.ndarray | None:
        """What Llama 3's scaling divides each rotary frequency by. The file holds that as a tensor."""
        if self.rope["rope_type"] != "llama3":
            return None
        unscaled = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
        return (unscaled / scaled).numpy()

    def _unsupported_features(self) -> dict[str, Any]:
        """Whether the model has each feature that llama.cpp assumes away. Its file would load, and answer otherwise."""
        config = self.config
        rope_type = self.rope["rope_type"]
        known_rope_types = (*_ROPE_TYPES, _FAMILY_ROPE_TYPES.get(self.architecture))
        activation = config.hidden_activation if self.is_gemma else config.hidden_act
        known_activation = "gelu_pytorch_tanh" if self.is_gemma else "silu"
        features = {
            f"{rope_type} rotary positions": rope_type not in known_rope_types,
            "a scale of its own for YaRN": self.rope.get("attention_factor") or self.rope.get("mscale", 1) != 1,
            f"{activation} activations": activation != known_activation,
            "another order of layers": not self._has_usual_order_of_layers(),
        }
        if self.is_gemma:
            is_largest = config.num_hidden_layers == GEMMA_27B_LAYERS
            assumed_scalar = config.hidden_size // config.num_attention_heads if is_largest else self.head_size
            features["another scale of attention"] = config.query_pre_attn_scalar != assumed_scalar
            features["attention in both directions"] = config.use_bidirectional_attention
        if self.architecture == MODEL_ARCH.QWEN3MOE:
            features["dense layers"] = config.mlp_only_layers or config.decoder_sparse_step != 1
            features["unnormalized expert weights"] = not config.norm_topk_prob
        return features

    def _has_usual_order_of_layers(self) -> bool:
        if self.is_gemma or self.has_delta_net:
            period = _GEMMA_PERIOD if self.is_gemma else self._attention_period()
            is_full = [kind == "full_attention" for kind in self.config.layer_types]
            return _is_periodic(is_full, period)
        if self.architecture == MODEL_ARCH.SMOLLM3:
            # Despite the name, 1 means that a layer rotates.
            lacks_rope = [not rotates for rotates in self.config.no_rope_layers]
            return _is_periodic(lacks_rope, _SMOLLM3_PERIOD)
        return True

    def _attention_period(self) -> int:
        """The number of the first layer with full attention, from 1. If there is none, it is one past the last."""
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def _context_length(self) -> int:
        context = self.config.max_position_embeddings
        window = getattr(self.config, "sliding_window", None)
        if self.is_gemma or not window or window >= context:
            return context
        console.notice(f"llama.cpp ignores this model's sliding window, so the GGUF's context is {window:,} tokens.")
        return window

    def _write_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self.rope
        writer.add_rope_dimension_count(int(self.head_size * rope.get("partial_rotary_factor", 1)))
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            self._write_yarn(writer)

    def _write_yarn(self, writer: gguf.GGUFWriter) -> None:
        rope = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0} | self.rope
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        # Ollama runs this family itself, and reads the same under other names.
        for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            writer.add_float32(f"{self.name}.rope.scaling.{name}", rope[name])
        writer.add_float32(f"{self.name}.rope.scaling_beta", rope["llama_4_scaling_beta"])

    def _write_gemma(self, writer: gguf.GGUFWriter) -> None:
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_rope_freq_base_swa(self.config.rope_parameters["sliding_attention"]["rope_theta"])
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)

    def _write_delta_net(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_full_attention_interval(self._attention_period())
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def _write_experts(self, writer: gguf.GGUFWriter) -> None:
        writer.add_expert_count(self.config.num_experts)
        writer.add_expert_used_count(self.config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.config.moe_intermediate_size)
        if getattr(self.config, "shared_expert_intermediate_size", None):
            writer.add_expert_shared_feed_forward_length(self.config.shared_expert_intermediate_size)


def _is_periodic(marks: list[bool], period: int) -> bool:
    """Whether the last of every `period` layers is marked, and no other."""
    return marks == [(index + 1) % period == 0 for index in range(len(marks))]
