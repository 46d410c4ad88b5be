"""report.html, for a run and for a sweep: one page that needs no other file."""

from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from nibbletune.cli import program
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.io import files

_ONE_OFF_FLAGS = {"config", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "dump_examples"}


def command_line(config: TrainConfig, ranks: int) -> str:
    """A command that would repeat the run."""
    declared = config.declared()
    values = config.as_dict()
    chosen = config.given | {name for name in config.implied if values[name] != declared[name].default}
    return f"{program.command('finetune', ranks)} {flags.spell(config, chosen - _ONE_OFF_FLAGS)}"


def write_page(path: Path, **content: Any) -> None:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(content)
    files.write_text(path, page.encode(errors="replace").decode())
