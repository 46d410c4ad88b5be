"""Model cards, and --push_to_hub against a stand-in for the hub."""

import shlex
from pathlib import Path

import hub as stand_in
import pytest
import tiny
from huggingface_hub import ModelCard

import export_hf_checkpoint
from nibbletune.export import shards
from nibbletune.model.adapted import AdaptedModel


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with stand_in.serving(stand_in.WritableHub) as hub:
        yield hub


def download(files, folder):
    Path(folder).mkdir()
    for name, content in files.items():
        Path(folder, name).write_bytes(content)


def test_a_run_goes_up_private_without_paths_and_exports_from_there(run, hub, tmp_path_factory):
    tiny.write_rows("run/README.md", ["My secret notes"])
    outcome = run.finetune(push_to_hub="tuned", save_steps=1, val_set_size=2, system_prompt="Be brief.")
    run.export(push_to_hub="me/merged", gguf="f16")
    assert hub.private == {"me/tuned": True, "me/merged": True} and "/me/tuned" in outcome.out
    adapter = {"adapter_config.json", "adapter_model.safetensors", "probe.safetensors", "run.json", "README.md"}
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert hub.files["me/tuned"].keys() == {*adapter, "checksums.json", *tokenizer}
    assert hub.files["me/merged"].keys() == {path.name for path in Path("export").iterdir()}
    for name, content in [item for files in hub.files.values() for item in files.items()]:
        assert str(tmp_path_factory.getbasetemp()).encode() not in content and b"secret" not in content, name
    download(hub.files["me/tuned"], "downloaded")
    run.export(lora_weights="downloaded", base_model=run.model, output_dir="again", push_to_hub=False)
    assert len(hub.files) == 2
    assert Path("again/model.safetensors").read_bytes() == hub.files["me/merged"]["model.safetensors"]


def test_what_would_fail_or_publish_is_refused_before_the_work(run, hub, monkeypatch):
    run.finetune(output_dir="done", push_to_hub="me/adapter", hub_private_repo=False)
    assert hub.private == {"me/adapter": False}
    monkeypatch.setattr(AdaptedModel, "load", None)
    monkeypatch.setattr(shards, "write", None)
    for repository, error in (("them/model", "cannot write to"), ("me/adapter", "is public"), ("a/b/c", "USER/NAME")):
        assert error in run.finetune(push_to_hub=repository, status=2).err
        assert error in run.export(lora_weights="done", push_to_hub=repository, status=2).err
    mixing = run.export(lora_weights="done", push_to_hub="me/adapter", hub_private_repo=False, status=2)
    assert "another kind of model" in mixing.err
    run.finetune("--dry_run", "--push_to_hub", hub_model_id="me/new")
    assert "USER/NAME" in run.finetune("--push_to_hub", output_dir=None, status=2).err and "me/new" not in hub.files
    monkeypatch.setenv("HF_TOKEN", "expired")
    error = run.finetune(push_to_hub="me/new", status=2).err
    assert "hf auth login" in error and "expired" not in error
    monkeypatch.setattr("huggingface_hub.hf_api.get_token", lambda: None)
    assert "needs a login" in run.finetune("--dry_run", push_to_hub="me/new", status=2).err
    run.finetune("--dry_run", push_to_hub=False, hub_model_id="me/new")
    assert not Path("run").exists() and not Path("export").exists()


def test_a_failed_upload_loses_nothing_and_is_repeated_alone(run, hub, monkeypatch):
    hub.is_down = True
    errors = [run.finetune(push_to_hub="tuned", status=1).err, run.export(push_to_hub="merged", status=1).err]
    hub.is_down, hub.files["me/merged"] = (
        False,
        dict.fromkeys(["model.safetensors.index.json", "a.gguf", "LICENSE"], b""),
    )
    monkeypatch.setattr(AdaptedModel, "__init__", None)
    for error in errors:
        assert export_hf_checkpoint.main(shlex.split(error[error.index("--push_only") :])) == 0
    assert hub.files["me/tuned"]["adapter_model.safetensors"] == Path("run/adapter_model.safetensors").read_bytes()
    assert hub.files["me/merged"].keys() == {"LICENSE", *(path.name for path in Path("export").iterdir())}
    assert export_hf_checkpoint.main(["--push_only=.", "--push_to_hub=tuned"]) == 2


def test_a_changed_adapter_goes_up_only_without_its_checksum(run, hub, capsys):
    run.finetune(push_to_hub="tuned")
    tiny.zero_the_end("run/adapter_model.safetensors")
    push = ["--push_only=run", "--push_to_hub=tuned"]
    assert export_hf_checkpoint.main(push) == 2
    assert "has changed since it was saved" in capsys.readouterr().err
    Path("run/checksums.json").unlink()
    assert export_hf_checkpoint.main(push) == 0
    assert "checksums.json" not in hub.files["me/tuned"]


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_run_that_lacks_its_adapter_is_not_uploaded(run, hub, capsys, name):
    run.finetune()
    Path("run", name).unlink()
    assert export_hf_checkpoint.main(["--push_only=run", "--push_to_hub=tuned"]) == 2
    assert f"has no {name}" in capsys.readouterr().err
    assert not hub.files


@pytest.mark.parametrize(("folder", "name"), [("export", "model.safetensors"), ("run", "tokenizer.json")])
def test_any_other_missing_file_is_named(run, hub, capsys, folder, name):
    run.finetune()
    run.export()
    Path(folder, name).unlink()
    assert export_hf_checkpoint.main([f"--push_only={folder}", "--push_to_hub=model"]) == 0
    assert f"no longer has {name}" in capsys.readouterr().err


def test_a_runs_card_has_an_adapters_metadata_and_never_replaces_the_users_own(run):
    with stand_in.serving() as hub:
        hub.push(tiny.save_model("base"))
        run.finetune(base_model="some/model", cache_dir="cache")
    card = ModelCard.load("run/README.md")
    assert (card.data.base_model, card.data.library_name) == ("some/model", "peft")
    assert card.data["base_model_relation"] == "adapter" and "| steps | 3 |" in card.text
    run.finetune("--overwrite_output_dir", max_steps=2)
    text = Path("run/README.md").read_text()
    assert "| steps | 2 |" in text
    Path("run/README.md").write_text(edited := text.replace("A LoRA", "My"))
    assert "no model card" in run.finetune("--overwrite_output_dir").err and Path("run/README.md").read_text() == edited
