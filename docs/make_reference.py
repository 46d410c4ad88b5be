"""Write docs/options.md and docs/other-tools.md's table from the code. Run it with `make docs`."""

from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from nibbletune.config import flags, options
from nibbletune.config.other_tools import aliases

HERE = Path(__file__).parent
TABLE_HEADING = "## Every flag\n"
INTRODUCTION = """# Options

This page is made from `nibbletune/options.py` by `make docs`.

Every flag takes `--name=value` or `--name value`, with hyphens or underscores. A boolean takes `--name`, `--name=True`
or `--name False`. A list takes `a b`, `a,b`, `[a,b]` or `"['a','b']"`; the items of `--stop` and `--special_tokens` are
taken as typed. A repeated flag adds to a list and replaces anything else. `--config FILE` reads `name: value` lines of
YAML, and flags win over it.

Results go to stdout, progress and notices to stderr.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 2 | Bad input: one message with the cause and the fix |
| 130, 143 | Stopped by Ctrl-C or SIGTERM, after saving |
| 1 | Anything else |
"""


def options_page() -> str:
    scripts: dict[str, type[options.Config]] = {
        "All three scripts": options.Config,
        "finetune.py": options.TrainConfig,
        "export_hf_checkpoint.py": options.ExportConfig,
        "generate.py": options.GenerateConfig,
    }
    lines = [INTRODUCTION.rstrip()]
    for script, kind in scripts.items():
        for section in kind.sections().values():
            if section is options.HubOptions and kind is not options.Config:
                continue
            lines += [
                "",
                f"## {script}: {section.__doc__.lower()}",
                "",
                "| Flag | Default | Meaning |",
                "|---|---|---|",
            ]
            for item in fields(section):
                takes, default = flags.describe(item)
                flag = f"--{item.name} {takes}".strip().replace("|", "\\|")
                lines.append(f"| `{flag}` | {default} | {item.metadata['help']} |")
    return "\n".join(lines) + "\n"


def other_tools_page() -> str:
    by_meaning = defaultdict(list)
    for flag, alias in aliases.ALIASES.items():
        by_meaning[alias.meaning].append(f"`--{flag}`")
    rows = "".join(f"| {', '.join(names)} | {meaning} |\n" for meaning, names in by_meaning.items())
    written = (HERE / "other-tools.md").read_text().partition(TABLE_HEADING)[0]
    return (
        f"{written}{TABLE_HEADING}\n`make docs` makes this table from the code.\n\n| Theirs | Here |\n|---|---|\n{rows}"
    )


PAGES = {"options.md": options_page, "other-tools.md": other_tools_page}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (HERE / name).write_text(make())
