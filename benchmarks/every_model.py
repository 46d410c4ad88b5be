"""Build every causal model type in transformers tiny, then train, export and ask it. For docs/models.md."""

import argparse
import contextlib
import io
import json
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

import random_model
import torch
import transformers
from markdown_table import print_headings, print_row
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import export_hf_checkpoint
import finetune
import generate
from nibbletune import runs
from nibbletune.io import files

_SIZES = {  # Each size, and the settings that get it under all the names that configs have for them.
    128: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim lru_width attention_hidden_size",
    256: "intermediate_size ffn_dim d_ff n_inner dff ffn_hidden_size decoder_ffn_dim intermediate_size_mlp",
    64: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank expert_ffn_hidden_size",
    32: "head_dim linear_key_head_dim linear_value_head_dim",
    16: "rotary_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads num_hidden_layers n_layer "
    "n_layers num_layers encoder_layers decoder_layers linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k attn_layer_period",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset",
}
_MOST_WEIGHTS = 40_000_000
_USAGE_ERROR = 2  # The scripts' exit status for what they refuse.
_NOT_BUILT = "Plain transformers does not run it at this size"


def tiny_config(config_class: Any, tokenizer: Any) -> Any:
    """A class's default config, with tiny values for whichever of the sizes it has."""
    default = config_class()
    sizes: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "is_decoder": True}
    sizes |= {"attn_layer_indices": [1]}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    if "qk_rope_head_dim" in vars(default):  # Latent attention works out its heads' size.
        del sizes["head_dim"]
    settings: dict[str, Any] = {name: size for name, size in sizes.items() if name in vars(default)}
    for name in config_class.sub_configs:
        sub_config = getattr(default, name, None)
        if sub_config is not None:
            settings[name] = tiny_config(type(sub_config), tokenizer)
    return config_class(**settings)


def build(model_type: str, tokenizer: Any) -> None:
    """Save a tiny model as "base". Raises if transformers itself cannot train it or generate with it."""
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], tokenizer)
    is_wrapper = type(config) in transformers.AutoModelForImageTextToText._model_mapping
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise MemoryError
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    model = auto.from_pretrained("base")
    ids = torch.arange(5, 25)[None]
    model(input_ids=ids, use_cache=False).logits.sum().backward()
    model.generate(input_ids=ids, max_new_tokens=2, use_cache=True)


def outcome(model_type: str, tokenizer: Any) -> tuple[str, str]:
    """The row of the table that this type belongs in, and the output or the error that says why."""
    try:
        build(model_type, tokenizer)
    except Exception as error:
        return _NOT_BUILT, repr(error)
    commands = {
        finetune: "--base_model=base --output_dir=run --max_steps=1 --max_train_samples=4 --val_set_size=0 --lr=1e-2",
        export_hf_checkpoint: "--lora_weights=run --output_dir=export",
        generate: "--lora_weights=run --prompt=Hello --max_new_tokens=3",
    }
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        for script, flags in commands.items():
            try:
                status = script.main(flags.split())
            except Exception:
                return f"A traceback in {script.__name__}", traceback.format_exc()
            if script is finetune and status == _USAGE_ERROR:
                return "Refused before step 1", output.getvalue()
            if status:
                return f"{script.__name__} fails", output.getvalue()
    is_packed = "packing" in files.read_json(Path("run", runs.RUN))["fast_path"]
    return f"Trains {'packed' if is_packed else 'padded'}, exports and answers", output.getvalue()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--log", type=Path, help="JSON Lines of what each printed")
    args = parser.parse_args(argv)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = random_model.small_tokenizer()
    types_by_result = defaultdict(list)
    for model_type in args.types:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            result, output = outcome(model_type, tokenizer)
        types_by_result[result].append(model_type)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps({"type": model_type, "result": result, "said": output}), file=log)
    print_headings("Result", "Count", "Model types")
    for result, types in sorted(types_by_result.items(), reverse=True):
        print_row(result, len(types), ", ".join(types))


if __name__ == "__main__":
    main()
