"""Tiny random models and data, and stock transformers and PEFT as the reference for them."""

import functools
import itertools
import json
import random
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

QWEN_SPLITTING = PRETOKENIZE_REGEX
ROOT = Path(__file__).parents[2]
FLOAT32 = {"bf16": False, "fp16": False}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "What is the sum of these numbers? Please add them, and think it over. It is so. user assistant system",
    "The quick brown fox doesn't jump over 12345 lazy dogs.\n\n  It's  2024, and we'll see: naïve café 日本語.",
] * 3

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
GATED = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 4096}
FAMILIES = {
    "llama": ("llama", GATED),
    "llama_tied": ("llama", GATED | {"tie_word_embeddings": True}),
    "mistral": ("mistral", GATED | {"sliding_window": 12}),
    "smollm3": ("smollm3", GATED | {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", GATED),
    "qwen3": ("qwen3", GATED | {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        GATED | {"head_dim": 16, "sliding_window": 12, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    ),
    "gemma3": (
        "gemma3_text",
        GATED | {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi": ("phi", GATED),
    "phi3": ("phi3", GATED),
    "granite": ("granite", GATED | {"logits_scaling": 4.0}),
    "gpt_neox": ("gpt_neox", SIZES | {"intermediate_size": 128}),
    "falcon": ("falcon", SIZES),
    "falcon_alibi": ("falcon", SIZES | {"alibi": True}),
    "gpt2": ("gpt2", SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "mixtral": ("mixtral", GATED | {"num_local_experts": 4}),
    "bloom": ("bloom", SIZES),
    "lfm2": ("lfm2", GATED | {"layer_types": ["conv", "full_attention"]}),
}


def split_by(pattern):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def byte_level(special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), splitter=None, bos=None, eos=None):
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer, raw.decoder = splitter or pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": list(special), "initial_alphabet": alphabet, "show_progress": False}
    raw.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=380, **settings))
    if bos:
        raw.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, raw.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=raw, bos_token=bos, eos_token=eos or special[-1])


def sentencepiece(folder):
    """A real SentencePiece model with Llama 2's settings, as transformers converts it."""
    import sentencepiece

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=384,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


@functools.cache
def chat_tokenizer():
    tokenizer = byte_level()
    tokenizer.chat_template = CHATML
    return tokenizer


def save_model(folder, family="llama", tokenizer=None, seed=0, dtype=torch.float32, **overrides):
    kind, sizes = FAMILIES[family]
    tokenizer = tokenizer or chat_tokenizer()
    tokens = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": 0,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | tokens | overrides)
    )
    with torch.no_grad():  # Norms of exactly one and biases of zero would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def sums(count):
    chance = random.Random(1)
    terms = ([chance.randint(1, 30) for _ in range(chance.randint(2, 7))] for _ in range(count))
    return [
        {"question": f"What is the sum of {' and '.join(map(str, t))}?", "answer": f"It is {sum(t)}." + " So." * len(t)}
        for t in terms
    ]


def short_sums(count):
    """For tests that generate answers, which may be twice as long as these."""
    return [row | {"answer": row["answer"].partition(".")[0]} for row in sums(count)]


def pairs(count):
    """Sums, each with a wrong answer of another length."""
    return [
        {"prompt": row["question"], "chosen": row["answer"], "rejected": f"No, {index}." + " No." * (index % 3)}
        for index, row in enumerate(sums(count))
    ]


def labelled(count):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if index % 3 else "rejected"], "label": index % 3 > 0}
        for index, row in enumerate(pairs(count))
    ]


def tool_row(argument="city", as_string=False):
    arguments = {argument: "Oslo", "days": 2}
    schema = {
        "name": "forecast",
        "description": "Looks ahead.",
        "parameters": {"type": "object", "properties": {argument: {"type": "string"}}},
    }
    call = {"name": "forecast", "arguments": json.dumps(arguments) if as_string else arguments}
    turns = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "Sleet"},
        {"role": "assistant", "content": "Take a coat."},
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": schema}]}


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def metrics(folder="run", key="loss"):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if key in line]


def adapter(folder="run"):
    return load_file(Path(folder, "adapter_model.safetensors"))


def zero_the_end(path):
    """As a download leaves it that had set the file's size, and did not finish."""
    Path(path).write_bytes(Path(path).read_bytes()[:-400] + bytes(400))


def distance(first, second):
    """The relative distance of two sets of tensors."""
    assert first.keys() == second.keys()
    a, b = (torch.cat([tensors[key].flatten().cpu() for key in sorted(first)]) for tensors in (first, second))
    return float((a - b).norm() / b.norm())


def trained_texts(tokenizer, example):
    runs = itertools.groupby(example["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for trained, labels in runs if trained]


def stock_model(folder, bits=16, adapter=None, quant_type="nf4", double_quant=True):
    """What a user of transformers and PEFT gets, in float32."""
    settings = {"bnb_4bit_quant_type": quant_type, "bnb_4bit_use_double_quant": double_quant}
    quantization = (
        {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)} if bits == 4 else {}
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"  # Where we quantize: the two round some scales apart.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", device_map={"": device}, **quantization
    ).to("cpu")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # Its repacking would make the reference inexact.
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def rounded_to_nf4(folder):
    """NF4's values in plain layers. Taken flat, as with AVX-512 bitsandbytes misreads blocks that span rows."""
    model = stock_model(folder)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            packed = bnb.quantize_4bit(weight.data.flatten(), quant_type="nf4", compress_statistics=True)
            weight.data = bnb.dequantize_4bit(*packed).reshape(weight.shape)
    return model


def stock_adapter(base, folder, model=None, **settings):
    """An adapter made by PEFT alone, with values as if it had been trained."""
    torch.manual_seed(1)
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    model = get_peft_model(model or stock_model(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def stock_answer(model, *texts, tokens=8):
    tokenizer = chat_tokenizer()
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids).removesuffix("<|im_end|>")


def stock_loss(model, examples):
    """The mean over all labels, one example at a time."""
    total = count = 0
    for example in examples:
        ids, labels = torch.tensor([example["input_ids"]]), torch.tensor(example["labels"][1:])
        total += torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


@torch.no_grad()
def kl(reference, other):
    """Over the whole vocabulary, on tokens that the export's own check never sees."""
    ids = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0))
    p, q = (model(input_ids=ids).logits.double().log_softmax(-1) for model in (reference, other))
    return float((p.exp() * (p - q)).sum(-1).mean())
