"""QLoRA as people train it without nibbletune, on the tokens that `finetune.py --dump_examples` wrote.

All recipes use NF4 with double quantization, rank 16 on every linear layer, and no dropout:
    trl         TRL's SFTTrainer as it comes: padded batches, gradient checkpointing
    trl_tuned   the fastest TRL setting that we found: batches grouped by length, no checkpointing
    trl_liger   trl_tuned with Liger's kernels, for a GPU
"""

import argparse
import json
import resource
import tempfile
import time
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import SFTConfig, SFTTrainer


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["trl", "trl_tuned", "trl_liger"])
    parser.add_argument("model")
    parser.add_argument("examples")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--bits", type=int, default=4)
    args = parser.parse_args()

    gpu, tuned = torch.cuda.is_available(), args.recipe != "trl"
    dtype = torch.bfloat16 if gpu else torch.float32
    four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=args.bits == 4, load_in_8bit=args.bits == 8, **four_bit)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model,
        quantization_config=quantization if args.bits < 16 else None,
        dtype=dtype,
        device_map={"": 0 if gpu else "cpu"},
    )
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    with open(args.examples) as file:
        data = Dataset.from_list([json.loads(line) for line in file])

    clock, batch_tokens = StepClock(), []
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            output_dir=scratch,
            per_device_train_batch_size=args.batch // args.accumulate,
            gradient_accumulation_steps=args.accumulate,
            num_train_epochs=1,
            learning_rate=2e-4,
            max_length=None,
            activation_checkpointing=not tuned,
            train_sampling_strategy="group_by_length" if tuned else "random",
            use_liger_kernel=args.recipe == "trl_liger",
            bf16=gpu,
            use_cpu=not gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        trainer = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        collate = trainer.data_collator

        def counting(examples: list[dict[str, list[int]]]) -> Any:
            batch_tokens.append(sum(len(example["input_ids"]) for example in examples))
            return collate(examples)

        trainer.data_collator = counting
        loss = trainer.train().training_loss

    peak = torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    speed = sum(batch_tokens[args.accumulate :]) / (clock.ends[-1] - clock.ends[0])
    print(json.dumps({"tokens_per_second": speed, "peak_memory_bytes": peak, "loss": loss}))


if __name__ == "__main__":
    main()
