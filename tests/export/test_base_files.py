"""The export keeps the base's own files, as transformers 4 wrote and reads them, and its card is only text."""

import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from markdown_it import MarkdownIt


@pytest.fixture
def base(run):
    folder = Path(shutil.copytree(run.model, "base"))
    config = tiny.read_json(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    tiny.write_rows(folder / "config.json", [config | {"rope_theta": 100_000, "torch_dtype": "float32"}])
    (folder / "chat_template.jinja").unlink()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": tiny.CHATML}
    tiny.write_rows(folder / "tokenizer_config.json", [settings])
    tiny.write_rows(folder / "special_tokens_map.json", [{"eos_token": "<|im_end|>"}])
    tiny.write_rows(folder / "preprocessor_config.json", [{"size": 8}])
    return folder


def test_files_that_training_did_not_change_keep_their_bytes(run, base):
    run.finetune(base_model=base, data_path=tiny.write_rows("long.jsonl", [{"prompt": "Hi", "response": " so" * 70}]))
    run.export()
    for path in base.glob("*.json"):
        assert Path("export", path.name).read_bytes() == path.read_bytes(), path.name


def test_only_what_training_changed_is_edited(run, base):
    run.finetune(base_model=base, special_tokens="<yes>", system_prompt="Add.")
    assert "original files" not in run.export(dtype="bfloat16").err

    def changed(name):
        before, after = tiny.read_json(base / name), tiny.read_json(f"export/{name}")
        return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}

    assert changed("config.json") == {"torch_dtype", "vocab_size"}
    assert changed("tokenizer.json") == {"added_tokens"}
    assert changed("tokenizer_config.json") == {"chat_template", "added_tokens_decoder"}
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    assert tokenizer.encode("<yes>") == [len(tiny.chat_tokenizer())]
    assert "Add." in tiny.read_json("export/tokenizer_config.json")["chat_template"] == tokenizer.chat_template


def test_another_tokenizers_files_are_taken_from_it_or_their_absence_is_said(run, base):
    other = tiny.save_model("other", tokenizer=tiny.byte_level(("<a>", "<b>", "<c>")))
    run.finetune(base_model=other, tokenizer=base)
    run.export()
    assert Path("export/tokenizer_config.json").read_bytes() == (base / "tokenizer_config.json").read_bytes()
    shutil.rmtree(base)
    assert "original files were not found" in run.export("--overwrite_output_dir").err
    assert transformers.AutoTokenizer.from_pretrained("export").eos_token == "<|im_end|>"


def test_no_name_or_system_prompt_becomes_markup_in_the_card(run):
    data = shutil.copy(run.data, "<img src=x onerror=y>\n\n# ![a](b) `.jsonl")
    run.finetune(data_path=data, system_prompt="\n````\n`````\n<script>z</script>")
    run.export(output_dir="<b>name")
    page = MarkdownIt().enable("table").render(Path("<b>name/README.md").read_text())
    assert not any(tag in page for tag in ("<img", "<script", "<b>")) and page.count("<h1>") == 1
    assert "&lt;img src=x onerror=y&gt;" in page and "&lt;script&gt;z" in page
