"""Answer a file of questions with transformers' own `generate`, greedily, on a base in NF4. `sampling.py` runs this."""

import argparse
import json
from pathlib import Path

import bitsandbytes
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base_model", required=True)
    parser.add_argument("--prompts_file", type=Path, required=True)
    parser.add_argument("--output_file", type=Path, required=True)
    parser.add_argument("--system_prompt")
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--max_new_tokens", type=int, required=True)
    parser.add_argument(
        "--bfloat16_kernel",
        action="store_true",
        help="let bitsandbytes multiply in bfloat16 on a CPU that can, as it does unasked, whatever the compute type",
    )
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.base_model, quantization_config=quantization, dtype=dtype, device_map={"": device}
    )
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit) and not args.bfloat16_kernel:
            layer.support_avx512bf16_for_cpu = False
    tokenizer = AutoTokenizer.from_pretrained(args.base_model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    questions = [json.loads(line)["question"] for line in args.prompts_file.read_text().splitlines()]
    chats = [[*system, {"role": "user", "content": question}] for question in questions]
    answers = []
    for start in range(0, len(chats), args.batch_size):
        batch = chats[start : start + args.batch_size]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, do_sample=False)
        answers += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    args.output_file.write_text("".join(json.dumps({"answer": answer}) + "\n" for answer in answers))


if __name__ == "__main__":
    main()
