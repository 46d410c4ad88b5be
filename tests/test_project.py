"""The wheel, the layering and the docs."""

import ast
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny

from nibbletune.config import options
from nibbletune.config.other_tools import aliases

SCRIPTS = ("finetune", "export_hf_checkpoint", "generate")
# A package imports only those before it.
LAYERS = (
    *("io", "config", "runs", "pictures", "cli", "data", "scoring", "devices", "formats", "base", "model", "kernels"),
    *(
        "vision",
        "distributed",
        "memory",
        "sampling",
        "engine",
        "objectives",
        "evaluate",
        "train",
        "report",
        "generation",
        "export",
    ),
)
WITHOUT_TORCH = {"io", "config", "pictures", "data", "scoring"}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("flag", "status", "text"),
    [("--help", 0, "--base_model"), ("--version", 0, "nibbletune 0."), ("--base_modle", 2, "--base_model")],
)
def test_help_and_flag_errors_do_not_wait_for_the_libraries(script, flag, status, text):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", tiny.ROOT / f"{script}.py", flag], capture_output=True, text=True
    )
    assert done.returncode == status and text in done.stdout + done.stderr
    assert not re.search(r"\| +(torch|transformers|numpy)$|Traceback", done.stderr, re.MULTILINE)


def test_the_wheel_holds_one_package_and_runs_beside_a_users_utils(run):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute()],
        cwd=tiny.ROOT,
        check=True,
    )
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("site")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"nibbletune"}
    Path("utils.py").write_text("raise SystemExit('the wrong utils')")
    entries = re.findall(r"(\S+) = (\S+):main", next(Path("site").glob("*/entry_points.txt")).read_text())
    code = "import nibbletune.utils; assert '/site/' in nibbletune.utils.__file__\n"
    for command, arguments in (
        ("nibbletune-finetune", [f"--base_model={run.model}", "--max_steps=1"]),
        ("nibbletune-export", []),
        ("nibbletune-generate", ["--prompt=Hi", "--max_new_tokens=2"]),
    ):
        code += f"from {dict(entries)[command]} import main; assert main({arguments}) == 0\n"
    code += "main(['--help'])"
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "nibbletune-export --lora_weights" in done.stdout and "Warning" not in done.stderr
    assert "nibbletune-generate --prompt " in done.stdout and "python generate.py" not in done.stdout


def imported_names(path):
    """Each as its dotted parts."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name.split(".") for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), name.name] for name in node.names)


def test_imports_go_one_way():
    package = tiny.ROOT / "nibbletune"
    assert [path.name for path in package.glob("*.py")] == ["__init__.py"]
    for path in package.glob("*/**/*.py"):
        own = path.relative_to(package).parts[0]
        for top, *inner in imported_names(path):
            assert top not in (*SCRIPTS, "utils"), path
            assert top != "torch" or own not in WITHOUT_TORCH, path
            if top == "nibbletune" and inner != ["__version__"]:
                assert LAYERS.index(inner[0]) <= LAYERS.index(own), path


def test_the_reference_pages_are_up_to_date():
    for name, make in runpy.run_path(str(tiny.ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (tiny.ROOT / "docs" / name).read_text() == make(), "run `make docs`"


def test_the_docs_commands_use_real_flags_and_their_links_lead_somewhere():
    kinds = dict(zip(SCRIPTS, (options.TrainConfig, options.ExportConfig, options.GenerateConfig), strict=True))
    for page in [*tiny.ROOT.glob("*.md"), *(tiny.ROOT / "docs").glob("*.md")]:
        text = page.read_text().replace("\\\n", " ")
        for script, rest in re.findall(rf"({'|'.join(SCRIPTS)})\.py( --[^`\n]*)", text):
            known = {*kinds[script].declared(), *(aliases.ALIASES if script == "finetune" else ())}
            assert set(re.findall(r" --(\w+)", rest)) <= known, page
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), page
