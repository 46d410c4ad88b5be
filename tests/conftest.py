# ruff: noqa: E402
import contextlib
import functools
import gc
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "USE_HUB_KERNELS": "NO"}
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # With AVX-512, some CPUs would train in bfloat16 unasked.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
for prefix in (".llama", ".ollama"):  # Where .ci/run installs them.
    os.environ["PATH"] += f"{os.pathsep}{Path(__file__).parents[1] / prefix / 'bin'}"

import torchvision_apart  # noqa: F401

from nibbletune.cli import libraries

libraries.import_bitsandbytes()  # As the scripts do, before anything else imports it.

import pretend_cuda
import pytest
import seeing
import shortcuts
import tiny
import torch

import export_hf_checkpoint
import finetune
import generate


def pytest_itemcollected(item):
    if {"models", "seeing_models"} & set(item.fixturenames):
        item.add_marker(pytest.mark.needs_model)


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects, which every full collection would walk again.


@pytest.fixture(scope="session", autouse=True)
def private_caches():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.setattr(os, "fsync", lambda descriptor: None)  # No test cuts the power.
        patch.setattr("datasets.config.HF_DATASETS_CACHE", Path(folder, "datasets"))
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_settings():
    """A test that calls the package's modules has no main() to put torch's global settings back."""
    with libraries.torch_settings_restored():
        yield


@pytest.fixture(autouse=True)
def shortcuts_taken(request):
    unasked = [
        shortcut for marker, shortcut in shortcuts.BY_MARKER.items() if not request.node.get_closest_marker(marker)
    ]
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.take(unasked, patch)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family) is the folder of a tiny random model, made once."""
    root = tmp_path_factory.mktemp("models")

    def get(family="llama"):
        return root / family if (root / family).exists() else tiny.save_model(root / family, family)

    return get


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    """The same for a family of the zoo, with its vision tower and its processor."""
    root = tmp_path_factory.mktemp("seeing")
    return functools.cache(lambda family: seeing.save(family, root / family))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "sums.jsonl", tiny.sums(40))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Scripts:
    """Runs the three scripts in this process. Each call asserts its exit status."""

    def __init__(self, capsys, model, data):
        self.capsys, self.model, self.data = capsys, model, data

    def _call(self, script, words, status, **options):
        self.capsys.readouterr()
        outcome = Outcome(script.main([*map(str, words), *tiny.as_flags(options)]), *self.capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    def finetune(self, *words, status=0, **options):
        defaults = {"base_model": self.model, "data_path": self.data, "output_dir": "run"}
        defaults |= {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-2, "val_set_size": 0}
        return self._call(finetune, words, status, **defaults | options)

    def finetune_as_typed(self, *words, status=0):
        return self._call(finetune, words, status)

    def export(self, *words, status=0, **options):
        return self._call(
            export_hf_checkpoint, words, status, **{"lora_weights": "run", "output_dir": "export"} | options
        )

    def generate(self, *words, status=0, **options):
        return self._call(generate, words, status, **options)

    def examples(self, path, *words, **options):
        """What would be trained on, and the dry run's output."""
        outcome = self.finetune("--dry_run", *words, data_path=path, dump_examples="dump.jsonl", **options)
        return [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()], outcome


@pytest.fixture
def run(capsys, models, data):
    return Scripts(capsys, models(), data)


@pytest.fixture
def gpu():
    with pretend_cuda.unless_real():
        yield


@pytest.fixture
def pretend():
    """pretend(count, capability) puts in cards until the test ends."""
    if torch.cuda.is_available():
        pytest.skip("a pretend CUDA cannot run beside a real one")
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(pretend_cuda.cards(*args, **kwargs))


@pytest.fixture
def shared():
    """Public data that is kept beside the repository, not in it."""
    folder = Path(os.environ.get("NIBBLETUNE_SHARED", tiny.ROOT.parent / "shared"))
    if not folder.is_dir():
        assert not os.environ.get("REQUIRE_SHARED"), f"{folder} is missing"
        pytest.skip("needs the public data and GPTQ samples in ../shared")
    return folder
