"""The projector file in real llama.cpp, against stock transformers and PEFT on the same picture."""

import base64
import io
import shlex
from pathlib import Path

import chat_templates
import gguf_bases
import llama_cpp
import numpy as np
import peft
import pytest
import seeing
import tiny
import torch
import transformers
import zoo
from grids import grid
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

from nibbletune.export import shards
from nibbletune.export.llama_cpp import picture_check, picture_prompts, towers

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOKENS = {
    "smolvlm": ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *TILES],
    "gemma3": ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    "qwen3_5": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"],
}
TEMPLATES = {"smolvlm": "smolvlm", "gemma3": "gemma3", "qwen3_5": "qwen3_5_nothink", "mistral3": "mistral_medium_3_5"}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
QUESTION = {"type": "text", "text": "What is it?"}
SYSTEM = {"role": "system", "content": [{"type": "text", "text": "Hi."}]}  # Mistral's own would drown a picture.
TOLERANCE = 0.01


def tokenizer_of(family):
    if family == "gemma3":
        tokenizer = gguf_bases.gemma_tokenizer()
    else:
        splitting = gguf_bases.QWEN_3_5_SPLITTING if family == "qwen3_5" else tiny.QWEN_SPLITTING
        tokenizer = tiny.byte_level(
            splitter=tiny.split_by(splitting), bos=None if family == "qwen3_5" else "<|im_start|>"
        )
    tokenizer.add_tokens([AddedToken(token, special=True) for token in TOKENS[family]], special_tokens=True)
    if family == "smolvlm":
        tokenizer.add_tokens(["\n\n"])  # llama.cpp needs it to be one token, as it is in real vocabularies.
    if family == "gemma3":
        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer.save_pretrained("pieces")
        tokenizer = transformers.AutoTokenizer.from_pretrained("pieces", extra_special_tokens=names)
    tokenizer.chat_template = (chat_templates.FOLDER / f"{TEMPLATES[family]}.jinja").read_text()
    return tokenizer


def processor_and_settings(family, tokenizer, longest_edge):
    """The processor, and the settings of the model that must agree with it."""
    index = tokenizer.convert_tokens_to_ids
    both = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    tower = zoo.TOWER | {"image_size": 64, "patch_size": 8}
    if family == "smolvlm":
        sizes = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": 64}}
        images = transformers.Idefics3ImageProcessor(**sizes, **COLOURS)
        settings = {"vision_config": tower, "scale_factor": 2, "image_token_id": index("<image>")}
        return transformers.Idefics3Processor(images, image_seq_len=16, **both), settings
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64}, **COLOURS)
        settings = {"vision_config": tower, "mm_tokens_per_image": 16, "image_token_index": index("<image_soft_token>")}
        return transformers.Gemma3Processor(images, image_seq_length=16, **both), settings
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": longest_edge}, patch_size=8, **COLOURS)
        tower |= {"model_type": "pixtral", "hidden_act": "silu", "image_size": 512}
        settings = {"vision_config": tower, "image_token_index": index("[IMG]")}
        return transformers.PixtralProcessor(images, patch_size=8, spatial_merge_size=2, **both), settings
    areas = {"shortest_edge": 32**2, "longest_edge": longest_edge**2}
    images = transformers.Qwen2VLImageProcessor(size=areas, patch_size=8, **COLOURS)
    settings = {"vision_config": zoo.QWEN_TOWER | {"patch_size": 8, "num_position_embeddings": 64}}
    settings |= {"image_token_id": index("<|image_pad|>"), "vision_start_token_id": index("<|vision_start|>")}
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, video_processor=videos, **both), settings


def make_base(family, longest_edge=64):
    """A base that sees, with its family's real chat template."""
    dense = family.removesuffix("_moe")
    tokenizer = tokenizer_of(dense)
    processor, settings = processor_and_settings(dense, tokenizer, longest_edge)
    kind, text, _ = zoo.FAMILIES[family]
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | gguf_bases.TODAYS.get(family, {}) | ids, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for parameter in model.parameters():  # A tower starts so weak, or at zero, that mistakes in it would not show.
        if parameter not in of_text or parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained("base")
    processor.save_pretrained("base")
    return Path("base")


def adapt_every_layer():
    """An adapter in `run` that also changes the tower and the projector."""
    model = zoo.stock("base")
    linears = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and name != "lm_head"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=linears, init_lora_weights=False)
    )
    adapted.save_pretrained("run")
    return adapted.eval()


def train_on_pictures(run, base, **options):
    run.finetune(base_model=base, data_path=seeing.write(), bits=16, max_steps=1, **options)


def noise(width=64, height=64, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def in_base64(picture):
    png = io.BytesIO()
    picture.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def serve_as_printed(summary):
    (line,) = (line for line in summary.splitlines() if "llama-server --model" in line)
    model, *flags = shlex.split(line.partition("--model")[2])
    return llama_cpp.serve(model, *flags, "--reasoning", "off")


def gap(post, model, parts, lead=""):
    """The largest difference in log-probability among the likeliest first tokens. The prompts must be equally long.

    `parts` are text parts and pictures. `lead` is what llama.cpp is known to put before a picture.
    """
    pictures = [part for part in parts if isinstance(part, Image.Image)]
    processor = transformers.AutoProcessor.from_pretrained("export")
    turn = {"role": "user", "content": [part if isinstance(part, dict) else {"type": "image"} for part in parts]}
    prompt = processor.apply_chat_template([SYSTEM, turn], add_generation_prompt=True).replace(
        "<image>", f"{lead}<image>"
    )
    inputs = processor(
        text=[prompt], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(**inputs).logits[0, -1].log_softmax(0)

    def on_the_wire(picture):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(picture)}"}}

    turn["content"] = [part if isinstance(part, dict) else on_the_wire(part) for part in parts]
    # The probabilities are those before the grammar, which only keeps the answer from being half a character.
    settings = {"max_tokens": 1, "logprobs": True, "top_logprobs": 10, "grammar": 'root ::= "a"', "cache_prompt": False}
    reply = post("v1/chat/completions", messages=[SYSTEM, turn], temperature=0, **settings)
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return max(abs(entry["logprob"] - expected[entry["id"]].item()) for entry in likeliest)


@grid(
    ("family", "longest_edge", "size"),
    [("smolvlm", 64, (64, 64)), ("qwen3_5", 64, (64, 64))],
    rest=[
        ("gemma3", 64, (64, 64)),
        ("mistral3", 96, (96, 48)),
        ("qwen3_5_moe", 64, (64, 64)),
        ("qwen3_5", 128, (128, 96)),
    ],
)
def test_llama_cpp_sees_as_transformers_does_with_an_adapted_tower(run, family, longest_edge, size):
    make_base(family, longest_edge)
    model = adapt_every_layer()
    summary = run.export(gguf="f16", dtype="float32", verify=False).out
    lead = "\n\n" if family == "smolvlm" else ""
    picture, other = noise(*size), noise(*size, seed=1)
    spaced = {"type": "text", "text": "Look. " if family == "gemma3" else "Look."}  # Its template trims each part.
    with serve_as_printed(summary) as post:
        for parts in ([picture, QUESTION], [QUESTION, picture], [spaced, picture, spaced, other], [QUESTION]):
            assert gap(post, model, parts, lead) < TOLERANCE
        for name, layer in model.named_modules():  # A file with the base's own tower would not have passed.
            if isinstance(layer, peft.tuners.lora.LoraLayer) and ("vision" in name or "visual" in name):
                layer.enable_adapters(False)
        assert gap(post, model, [picture, QUESTION], lead) > 2 * TOLERANCE


@pytest.mark.exhaustive
def test_tiles_come_in_transformers_order(run):
    make_base("smolvlm", longest_edge=128)
    model = adapt_every_layer()
    summary = run.export(gguf="f16", dtype="float32", verify=False).out
    # Each filter shrinks a flat colour alike, but for the few pixels where two meet.
    colours = np.random.default_rng(0).integers(96, 160, (2, 2, 3), dtype=np.uint8)
    picture = Image.fromarray(colours).resize((128, 128), Image.Resampling.NEAREST)
    with serve_as_printed(summary) as post:
        assert gap(post, model, [picture, QUESTION]) < TOLERANCE


FAULTS = {
    "other colours": ("smolvlm", towers, "_per_channel", lambda value: [0.5] * 3),
    "no rewritten template": ("mistral3", picture_prompts, "_needs_parts", lambda *_: False),
    "rows in transformers' order": ("mistral3", towers, "_neighbours_paired", lambda weight, heads: weight),
    "no added one": ("gemma3", towers.Gemma3, "converted", lambda *given: without_added_one(*given)),
}


def without_added_one(tower, name, tensor, converted=towers.Gemma3.converted):
    return converted(tower, name, tensor - 1 if "soft_emb_norm" in name else tensor)


@grid("fault", ["other colours"], rest=FAULTS)
def test_a_planted_fault_shows(run, monkeypatch, fault):
    family, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    make_base(family)
    model = adapt_every_layer()
    with serve_as_printed(run.export(gguf="f16", dtype="float32", verify=False).out) as post:
        assert gap(post, model, [QUESTION, noise()], "\n\n" if family == "smolvlm" else "") > 2 * TOLERANCE


@grid("family", ["qwen3_5"], rest=["smolvlm", "gemma3", "mistral3"])
def test_a_run_on_pictures_is_served_at_its_own_size_and_asked_about_one(run, family):
    llama_cpp.require("llama-server")
    train_on_pictures(run, make_base(family, longest_edge=128), max_pixels=96 * 64, val_set_size=2)
    outcome = run.export(gguf="f16", dtype="float32")
    record = tiny.read_json("export/export.json")
    (entry,) = record["gguf"]
    assert entry["mmproj"]["file"] == "mmproj-export.f16.gguf" in record["files"]
    assert "--mmproj export/mmproj-export.f16.gguf" in outcome.out and "try your own pictures" in outcome.err
    surplus = entry["llama_cpp"]["picture_prompt_tokens"] - entry["llama_cpp"]["trained_picture_prompt_tokens"]
    assert ("tokens of a question about a picture" in outcome.err) == (surplus != 0)
    assert family == "mistral3" or surplus == 0
    assert "puts an empty line" not in outcome.err
    assert ("Ollama serves text alone" in outcome.err) == ("mmproj" not in Path("export/Modelfile").read_text())


def test_a_run_of_one_tile_is_served_exactly_and_ollama_sees(run, create):
    base = make_base("smolvlm", longest_edge=128)
    train_on_pictures(run, base, max_pixels=64 * 64)
    outcome = run.export(gguf="f16", dtype="float32")
    assert "empty line" not in outcome.err and "tokens of a question" not in outcome.err
    with serve_as_printed(outcome.out) as post:
        assert gap(post, peft.PeftModel.from_pretrained(zoo.stock(base), "run"), [noise(), QUESTION]) < TOLERANCE

    ask = create("export/Modelfile")
    turn = {"role": "user", "content": QUESTION["text"]}
    settings = {"options": {"num_predict": 1, "num_thread": 1}, "logprobs": True}
    one, other = (ask(messages=[turn | {"images": [in_base64(noise(seed=seed))]}], **settings) for seed in (0, 1))
    assert one["logprobs"] != other["logprobs"]


@pytest.mark.exhaustive
def test_a_slow_server_is_not_waited_for(run, monkeypatch):
    llama_cpp.require("llama-server")
    train_on_pictures(run, make_base("smolvlm"))
    monkeypatch.setattr(picture_check, "_MOST_SECONDS", 1e-3)
    notices = run.export(gguf="f16", dtype="float32").err
    assert "its answer is not checked" in notices
    assert "puts an empty line" in notices  # This base has one tile with no --max_pixels, so its template stayed.


def test_without_a_projector_file_text_gets_a_notice_and_pictures_a_refusal(run, monkeypatch):
    base = make_base("smolvlm")
    monkeypatch.delitem(towers.TOWERS, "idefics3")
    run.finetune(base_model=base, max_steps=1)
    outcome = run.export(gguf="f16", verify=False)
    assert "text model alone, without its model.vision_model" in outcome.err and "mmproj" not in outcome.out

    train_on_pictures(run, base, overwrite_output_dir=True)
    monkeypatch.setattr(shards, "write", None)
    assert "no projector file for idefics3 models" in run.export(gguf="f16", output_dir="blind", status=2).err


@pytest.mark.exhaustive
def test_a_base_without_its_processor_or_its_towers_weights_still_exports_its_text(run):
    base = make_base("smolvlm")
    weights = load_file(base / "model.safetensors")
    save_file({name: weights[name] for name in weights if "vision" not in name}, base / "model.safetensors")
    run.finetune(base_model=base, max_steps=1)
    assert "without its tower's weights" in run.export(gguf="f16", verify=False).err
    (base / "processor_config.json").unlink()
    assert "without preprocessor_config.json" in run.export(gguf="f16", verify=False, output_dir="other").err


@grid("family", ["mistral3"], rest=["smolvlm", "gemma3", "qwen3_5"])
def test_chats_without_pictures_are_prompted_as_before(run, family):
    make_base(family)
    adapt_every_layer()
    run.export(gguf="f16", verify=False)
    row = tiny.tool_row()
    quoting = [{"role": "user", "content": "Is <image> or [IMG] or <start_of_image> a tag?"}]
    bodies = [{"messages": quoting}]
    if family in ("mistral3", "qwen3_5"):
        bodies.append({"messages": row["messages"][:1], "tools": row["tools"]})

    def seen(*flags):
        with llama_cpp.serve("export/export.f16.gguf", *flags) as post:
            return post("props")["chat_template_caps"], [post("apply-template", **body) for body in bodies]

    assert seen() == seen("--chat-template-file", "export/chat_template.jinja")
