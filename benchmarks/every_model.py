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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import export_hf_checkpoint
import finetune
import generate
from nibbletune import runs
from nibbletune.io import files

_SIZES = {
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
_NOT_BUILT = "Stock transformers does not run it at this size"


def tiny_config(kind: type, tokenizer: Any) -> Any:
    """Its defaults with whichever of the sizes it has."""
    default = kind()
    sizes: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "is_decoder": True}
    sizes |= {"attn_layer_indices": [1]}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    if "qk_rope_head_dim" in vars(default):  # Latent attention works out its heads' size.
        del sizes["head_dim"]
    settings: dict[str, Any] = {name: size for name, size in sizes.items() if name in vars(default)}
    for name in kind.sub_configs:  # type: ignore[attr-defined]
        if (part := getattr(default, name, None)) is not None:
            settings[name] = tiny_config(type(part), tokenizer)
    return kind(**settings)


def build(model_type: str, tokenizer: Any) -> None:
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], tokenizer)
    is_wrapper = type(config) in transformers.AutoModelForImageTextToText._model_mapping
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise MemoryError
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    model, ids = auto.from_pretrained("base"), torch.arange(5, 25)[None]
    model(input_ids=ids, use_cache=False).logits.sum().backward()
    model.generate(input_ids=ids, max_new_tokens=2, use_cache=True)


def outcome(model_type: str, tokenizer: Any) -> tuple[str, str]:
    """The row of the table, and the last that was printed."""
    try:
        build(model_type, tokenizer)
    except Exception as error:
        return _NOT_BUILT, repr(error)
    commands = {
        finetune: "--base_model=base --output_dir=run --max_steps=1 --max_train_samples=4 --val_set_size=0 --lr=1e-2",
        export_hf_checkpoint: "--lora_weights=run --output_dir=export",
        generate: "--lora_weights=run --prompt=Hello --max_new_tokens=3",
    }
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        for script, flags in commands.items():
            try:
                status = script.main(flags.split())
            except Exception:
                return f"A traceback in {script.__name__}", traceback.format_exc()
            if status:
                return (
                    "Refused before step 1" if script is finetune and status == 2 else f"{script.__name__} fails",
                    said.getvalue(),
                )
    is_packed = "packing" in files.read_json(Path("run", runs.RUN))["fast_path"]
    return f"Trains {'packed' if is_packed else 'padded'}, exports and answers", said.getvalue()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--log", type=Path, help="JSON Lines of what each printed")
    args = parser.parse_args(argv)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer, table = random_model.own_tokenizer(), defaultdict(list)
    for model_type in args.types:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            result, said = outcome(model_type, tokenizer)
        table[result].append(model_type)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps({"type": model_type, "result": result, "said": said}), file=log)
    print("| Result | Count | Model types |\n|---|---|---|")
    for result, types in sorted(table.items(), reverse=True):
        print(f"| {result} | {len(types)} | {', '.join(types)} |")


if __name__ == "__main__":
    main()
