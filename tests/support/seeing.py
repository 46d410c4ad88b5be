"""The zoo's families that have a vision tower, with their own processors, and stock transformers on their pictures."""

import json
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers
import zoo
from PIL import Image
from safetensors.torch import load_file, save_file


def _qwen(tokenizer):
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())


def _gemma3(tokenizer):
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _gemma4(tokenizer):
    images = transformers.Gemma4ImageProcessor(max_soft_tokens=140)
    sounds = transformers.Gemma4AudioFeatureExtractor()
    return transformers.Gemma4Processor(sounds, images, tokenizer, transformers.Gemma4VideoProcessor())


def _mistral3(tokenizer):
    images = transformers.PixtralImageProcessor(size={"longest_edge": 160}, patch_size=16)
    return transformers.PixtralProcessor(images, tokenizer, patch_size=16, spatial_merge_size=2)


def _muse(tokenizer):
    images = transformers.MuseGlimmerImageProcessor(max_image_tokens=24)
    return transformers.MuseGlimmerProcessor(images, transformers.MuseGlimmerVideoProcessor(), tokenizer)


def _smolvlm(tokenizer):
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=1)


_QWEN = (
    _qwen,
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    ["<|vision_start|>", "<|vision_end|>"],
)
_GEMMA4_SOUND = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA4 = (
    _gemma4,
    "<|image|>",
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"} | _GEMMA4_SOUND,
    [],
)
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# Each one's processor, what its template writes for a picture, and its tokens with a name and without.
FAMILIES = {
    "smolvlm": (
        _smolvlm,
        "<image>",
        {"image_token": "<image>"},
        ["<fake_token_around_image>", "<global-img>", *_TILES],
    ),
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen4_moe": _QWEN,
    "gemma3": (
        _gemma3,
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        [],
    ),
    "gemma4": _GEMMA4,
    "gemma4_moe": _GEMMA4,
    "mistral3": (_mistral3, "[IMG]", {"image_token": "[IMG]"}, ["[IMG_BREAK]", "[IMG_END]"]),
    "muse_glimmer": (_muse, "<|patch|>", {"image_token": "<|patch|>"}, ["<|image_start|>", "<|image_end|>"]),
}
_TEXT_SETTINGS = {
    "gemma4_moe": {"use_bidirectional_attention": "vision"},  # As the larger ones have it.
    "qwen4_moe": zoo.INDEXER_WITHOUT_TIES,
}
_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)


def save(family, folder):
    make_processor, marker, named, others = FAMILIES[family]
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": [*others, *named.values(), "<|video|>"]})
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.chat_template = tiny.CHATML.replace("{{ m.content }}", _CONTENT.replace("MARKER", marker))
    processor = make_processor(tokenizer)
    processor.chat_template = tokenizer.chat_template
    zoo.save(family, folder, tokenizer, **_TEXT_SETTINGS.get(family, {}))
    processor.save_pretrained(folder)
    _fill_zero_matrices(folder / "model.safetensors")
    name = "image_token_index" if "image_token_index" in tiny.read_json(folder / "config.json") else "image_token_id"
    tiny.edit_json(folder / "config.json", **{name: tokenizer.image_token_id})
    return folder


def _fill_zero_matrices(path):
    """Gemma 3's projector starts as zeros, and would make every picture the same."""
    tensors = load_file(path)
    for tensor in tensors.values():
        if tensor.ndim == 2 and not tensor.any():
            tensor.normal_(std=0.1)
    save_file(tensors, path, {"format": "pt"})


def draw(path, seed=0, size=(96, 64)):
    """Coloured squares, which a random tower tells apart."""
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(colours).resize(size, Image.Resampling.NEAREST).save(path)
    return Path(path)


def rows(folder="data"):
    """Rows that share their words and not their picture, the reverse, and rows with two pictures and with none."""
    for seed, size in enumerate([(96, 64), (96, 64), (64, 160)]):
        draw(Path(folder, f"{seed}.png"), seed, size)
    asked = [
        ("Think it over. <image>What is it?", ["0.png"]),
        ("Think it over. <image>What is it?", ["1.png"]),
        ("Think it over. <image>Please add them.", ["0.png"]),
        ("<image> and <image>, the sum?", ["2.png", "0.png"]),
        ("Think it over. What is it?", []),
        ("<image>The quick brown fox?", ["2.png"]),
    ]
    return [
        {"question": question, "images": images, "answer": f"It is {number}." + " So." * number}
        for number, (question, images) in enumerate(asked)
    ]


def write(folder="data"):
    return tiny.write_rows(Path(folder, "rows.jsonl"), rows(folder))


def prompt_inputs(base, row, folder="data"):
    """What the base's own processor makes of a row's question and pictures."""
    images = iter(row["images"])
    first, *others = row["question"].split("<image>")
    content = [{"type": "text", "text": first}]
    for text in others:
        content += [{"type": "image", "image": Image.open(Path(folder, next(images)))}, {"type": "text", "text": text}]
    processor = transformers.AutoProcessor.from_pretrained(base)
    turns = [{"role": "user", "content": content}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(turns, **options)


def answer_ids(base, text):
    return transformers.AutoTokenizer.from_pretrained(base).encode(f"{text}<|im_end|>")


def logprobs(model, inputs, answer):
    """Of an answer's ids, after a prompt's inputs."""
    answer = torch.tensor([answer])
    whole = dict(inputs, input_ids=torch.cat([inputs["input_ids"], answer], dim=1))
    whole["attention_mask"] = torch.ones_like(whole["input_ids"])
    for name in whole.keys() & {"token_type_ids", "mm_token_type_ids"}:
        whole[name] = torch.cat([whole[name], torch.zeros_like(answer)], dim=1)
    logits = model(**whole, use_cache=False).logits[0, -answer.shape[1] - 1 : -1]
    return logits.log_softmax(1).gather(1, answer.T)[:, 0]


def stock_loss(model, base, asked):
    answers = [logprobs(model, prompt_inputs(base, row), answer_ids(base, row["answer"])) for row in asked]
    return -torch.cat(answers).mean()


def stock_answer(model, base, row, **settings):
    inputs = prompt_inputs(base, row)
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False, **settings)[0, inputs["input_ids"].shape[1] :]
    return transformers.AutoTokenizer.from_pretrained(base).decode(ids).removesuffix("<|im_end|>")


def lines(text):
    return [json.loads(line) for line in text.splitlines()]
