"""Write a model of real size with random weights, to measure speed and memory without a download."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from nibbletune.export import shards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config.json, a folder, a hub name, or llama-2-7b")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="another depth")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    config = LlamaConfig() if args.config == "llama-2-7b" else AutoConfig.from_pretrained(args.config)
    config.num_hidden_layers, config.dtype = args.layers or config.num_hidden_layers, torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    if len(tokenizer) > config.vocab_size:  # Keep the model's shape, with a smaller vocabulary of the same kind.
        tokenizer = tokenizer.train_new_from_iterator(
            [Path(__file__).read_text()], config.vocab_size, show_progress=False
        )
    config.eos_token_id = tokenizer.eos_token_id
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    torch.manual_seed(0)
    noise = torch.randn(2**24).mul_(0.02).bfloat16()  # Drawing billions of numbers would take minutes.

    def values(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        piece = noise[int(torch.randint(2**20, ())) :]
        return piece.repeat(shape.numel() // len(piece) + 1)[: shape.numel()].view(shape)

    shards.write(((name, values(parameter.shape)) for name, parameter in model.named_parameters()), args.folder)
    print(args.folder)


if __name__ == "__main__":
    main()
