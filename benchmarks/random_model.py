"""Write a model of real size with random weights, to measure speed and memory without a download."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import nibbletune
from nibbletune.export import shards

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_SMALL = {"vocab_size": 49152, "hidden_size": 1024, "num_key_value_heads": 2}
SHAPES = {
    "llama-2-7b": LlamaConfig(),
    "llama-3-8b": LlamaConfig(intermediate_size=14336, **_LLAMA_3),
    "llama-3-70b": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **_LLAMA_3
    ),
    "qwen3-30b-a3b": AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=48, head_dim=128, num_key_value_heads=4, max_position_embeddings=40960
    ),
    "wide": LlamaConfig(  # Its attention is cheap enough for a CPU to take a long step.
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=4096,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=16384,
    ),
    "llama-3-1b": LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True, **_LLAMA_3
    ),
    "mixture-1b": AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=12, num_attention_heads=16, num_experts=64, moe_intermediate_size=384, **_SMALL
    ),
    "qwen3.5": AutoConfig.for_model(  # A third of the 0.8B model's layers.
        "qwen3_5_text",
        num_hidden_layers=8,
        intermediate_size=3584,
        num_attention_heads=8,
        linear_num_value_heads=16,
        **_SMALL,
    ),
    "toy": LlamaConfig(
        vocab_size=1024, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    ),
}
_END = "<|end|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}" + _END + "\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def small_tokenizer() -> Any:
    """A tokenizer that needs no download, learnt from the bundled example."""
    lines = (Path(nibbletune.__file__).parent / "data/example.jsonl").read_text().splitlines()
    raw = ByteLevelBPETokenizer()
    texts = (str(text) for line in lines for text in json.loads(line).values())
    raw.train_from_iterator(texts, vocab_size=1024, special_tokens=[_END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE)


def write_random_weights(model: torch.nn.Module, folder: Path) -> None:
    """Vectors are all ones. Matrices repeat one stretch of noise, since drawing billions of numbers takes minutes."""
    torch.manual_seed(0)
    noise = torch.randn(2**24).mul_(0.02).bfloat16()

    def values(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        offset = int(torch.randint(2**20, ()))
        stretch = noise[offset:]
        repeats = shape.numel() // len(stretch) + 1
        return stretch.repeat(repeats)[: shape.numel()].view(shape)

    shards.write(((name, values(parameter.shape)) for name, parameter in model.named_parameters()), folder)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help=f"a config.json, a folder, a hub name, or one of {', '.join(SHAPES)}")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="another depth")
    parser.add_argument("--tokenizer", help="a folder or a hub name (default: a small one that needs no download)")
    args = parser.parse_args(argv)

    config = SHAPES.get(args.config) or AutoConfig.from_pretrained(args.config)
    config.num_hidden_layers = args.layers or config.num_hidden_layers
    config.dtype = torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer) if args.tokenizer else small_tokenizer()
    if len(tokenizer) > config.vocab_size:  # Keep the model's shape, with a smaller vocabulary of the same kind.
        any_text = Path(__file__).read_text()
        tokenizer = tokenizer.train_new_from_iterator([any_text], config.vocab_size, show_progress=False)
    config.eos_token_id = tokenizer.eos_token_id
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    write_random_weights(model, args.folder)
    print(args.folder)


if __name__ == "__main__":
    main()
