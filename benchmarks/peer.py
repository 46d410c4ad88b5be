"""QLoRA as people train it without nibbletune, on the tokens that `finetune.py --dump_examples` wrote.

All recipes use NF4 with double quantization, rank 16 on the layers that our run adapted, and no dropout:
    trl         TRL's SFTTrainer as it comes: padded batches, gradient checkpointing
    trl_tuned   the fastest TRL setting that we found: batches grouped by length, no checkpointing
    trl_liger   trl_tuned with Liger's kernels, for a GPU
    unsloth     Unsloth's model under trl_tuned's settings, for a GPU
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from compare import PEERS

_LORA = {"r": 16, "lora_alpha": 32}


def unsloth_model(name: str, bits: int) -> Any:
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(name, load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=False, **_LORA)


def peft_model(name: str, bits: int, run: str) -> Any:
    """The base with a new adapter, which has the settings of our own run's."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig.from_pretrained(run)
    config.inference_mode = False
    return get_peft_model(load_base(name, bits, dtype_of(run)), config)


def load_base(name: str, bits: int, dtype: Any, auto_class: Any = None, unquantized: list[str] | None = None) -> Any:
    """The base as transformers and bitsandbytes load it."""
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    quantization = None
    if bits < 16:
        quantization = BitsAndBytesConfig(
            load_in_4bit=bits == 4,
            load_in_8bit=bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=unquantized,
        )
    return (auto_class or AutoModelForCausalLM).from_pretrained(
        name, quantization_config=quantization, dtype=dtype, device_map={"": device}
    )


def common_settings(scratch: str, dtype: Any) -> dict[str, Any]:
    """The training arguments that every peer gets."""
    import torch

    precision = {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu": not torch.cuda.is_available(),
    }
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return {"output_dir": scratch, "num_train_epochs": 1, **precision, **quiet}


def undo_unasked_bfloat16(trainer: Any) -> None:
    """TRL makes a new adapter bfloat16 even in a float32 run, and that is very slow on most CPUs."""
    for parameter in trainer.model.parameters():
        if parameter.requires_grad and trainer.args.use_cpu and not trainer.args.bf16:
            parameter.data = parameter.data.float()


def timed(trainer: Any) -> dict[str, float]:
    """Train, and return the seconds after the first step, the peak memory and the mean loss."""
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    step_ends = []

    class StepClock(transformers.TrainerCallback):
        """Records when each step ends."""

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            step_ends.append(time.perf_counter())

    trainer.add_callback(StepClock())
    loss = trainer.train().training_loss
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": step_ends[-1] - step_ends[0], "peak_memory_bytes": peak, "loss": loss}


def dtype_of(run: str | Path) -> Any:
    """The compute type of our own run, which every peer gets too."""
    import torch

    return getattr(torch, json.loads(Path(run, "run.json").read_text())["compute_dtype"])


def train(model: Any, args: argparse.Namespace) -> dict[str, float]:
    import transformers
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    is_tuned = args.recipe != "trl"
    micro_batch_tokens = []
    with open(args.examples) as file:
        data = Dataset.from_list([json.loads(line) for line in file])
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            per_device_train_batch_size=args.batch // args.accumulate,
            gradient_accumulation_steps=args.accumulate,
            learning_rate=2e-4,
            max_length=None,
            activation_checkpointing=not is_tuned,
            train_sampling_strategy="group_by_length" if is_tuned else "random",
            use_liger_kernel=args.recipe == "trl_liger",
            **common_settings(scratch, dtype_of(args.run)),
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        trainer = SFTTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)
        collate = trainer.data_collator

        def count_and_collate(examples: list[dict[str, list[int]]]) -> Any:
            micro_batch_tokens.append(sum(len(example["input_ids"]) for example in examples))
            return collate(examples)

        trainer.data_collator = count_and_collate
        result = timed(trainer)
    tokens_after_first_step = sum(micro_batch_tokens[args.accumulate :])
    return result | {"tokens_per_second": tokens_after_first_step / result["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("examples")
    parser.add_argument("run", help="our own, whose adapter's settings and compute type are used")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--bits", type=int, default=4)
    args = parser.parse_args()
    # The libraries are imported late because Unsloth patches them, and has to come first.
    if args.recipe == "unsloth":
        model = unsloth_model(args.model, args.bits)
    else:
        model = peft_model(args.model, args.bits, args.run)
    print(json.dumps(train(model, args)))


if __name__ == "__main__":
    main()
