"""Write docs/options.md and docs/other-tools.md's table from the code. Run it with `make docs`."""

from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from nibbletune.config import flags, options
from nibbletune.config.other_tools import aliases

HERE = Path(__file__).parent
TABLE_HEADING = "## Every flag\n"
INTRODUCTION = """# Options

Most runs need only a model and data. Every other flag has a default, and `--help` lists a script's flags.

```sh
python finetune.py --base_model MODEL --data_path data.jsonl
```

| Kind of flag | How to write it |
|---|---|
| Any | `--name=value` or `--name value`, with hyphens or underscores in the name |
| A boolean | `--name`, `--name=True` or `--name False` |
| A list | `a b`, `a,b`, `[a,b]` or `"['a','b']"`. The items of `--stop` and `--special_tokens` are taken as typed |

A repeated flag adds to a list and replaces anything else. `--config FILE` reads `name: value` lines of YAML, and flags
win over it. [Other tools' flags and files](other-tools.md) work too.

Results go to stdout, progress and notices to stderr.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 2 | Bad input: one message with the cause and the fix |
| 130, 143 | Stopped by Ctrl-C or SIGTERM, after saving |
| 1 | Anything else |

`make docs` makes this page from `nibbletune/config/options.py`.
"""
SCRIPTS: dict[str, type[options.Config]] = {
    "All three scripts": options.Config,
    "finetune.py": options.TrainConfig,
    "export_hf_checkpoint.py": options.ExportConfig,
    "generate.py": options.GenerateConfig,
}


def options_page() -> str:
    blocks = [INTRODUCTION]
    for script, kind in SCRIPTS.items():
        for section in kind.sections().values():
            is_listed_above = section is options.HubOptions and kind is not options.Config
            if not is_listed_above:
                blocks.append(f"## {script}: {section.__doc__.lower()}\n")
                blocks.append(section_table(section))
    return "\n".join(blocks)


def section_table(section: type) -> str:
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for option in fields(section):
        takes, default = flags.describe(option)
        flag = f"--{option.name} {takes}".strip().replace("|", "\\|")
        lines.append(f"| `{flag}` | {default} | {option.metadata['help']} |")
    return "\n".join(lines) + "\n"


def other_tools_page() -> str:
    """The page's prose as it stands, and a new table below it."""
    flags_by_meaning = defaultdict(list)
    for flag, alias in aliases.ALIASES.items():
        flags_by_meaning[alias.meaning].append(f"`--{flag}`")
    lines = ["`make docs` makes this table from the code.", "", "| Theirs | Here |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {meaning} |" for meaning, names in flags_by_meaning.items()]
    prose = (HERE / "other-tools.md").read_text().partition(TABLE_HEADING)[0]
    return prose + TABLE_HEADING + "\n" + "\n".join(lines) + "\n"


PAGES = {"options.md": options_page, "other-tools.md": other_tools_page}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (HERE / name).write_text(make())
