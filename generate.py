"""Try a run, an export or a hub model, in the prompt format that it was trained on.

python generate.py --prompt "Set a timer for ten minutes."        the newest finished run
python generate.py --base_model exports/NAME                      a chat, or a prompt from standard input
python generate.py --lora_weights runs/NAME --prompts_file test.csv --output_file answers.jsonl
"""

# The recipe imports its own parts, so that --help and a mistyped flag do not wait for torch.
from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nibbletune.cli import keywords, libraries, preflight, program
from nibbletune.config import flags
from nibbletune.config.options import GenerateConfig
from nibbletune.io.errors import UsageError

if TYPE_CHECKING:
    from nibbletune.generation.assistant import Assistant
    from nibbletune.generation.prompts import Prompt, Prompter

Results = list[dict[str, Any]]


def _recipe(config: GenerateConfig, prints: bool) -> Results:
    """Answer the prompts. Without `prints`, as in a call from Python, nothing goes to stdout."""
    from nibbletune.devices.selection import default_device
    from nibbletune.generation import setup
    from nibbletune.generation.assistant import Assistant
    from nibbletune.generation.prompts import Prompter, read_tools

    # 1. Find the model and its prompt format.
    options = config.input
    device = default_device()
    source, adapter = setup.open_base(config.model, config.hub)
    if options.compare and not adapter:
        raise UsageError("--compare turns an adapter off and on, so it needs --lora_weights.")
    chat = setup.load_chat_format(options, source, adapter)
    model = setup.empty_model(config.model.bits, source, adapter, device)

    # 2. Tokenize the prompts, so that a bad one is refused before any weight is read.
    prompter = Prompter(chat, source, read_tools(options.tools))
    prompts = prompter.read(options, config.hub)

    # 3. Load the weights.
    setup.show_model(source, model, adapter, chat, options.compare)
    policy = setup.load_policy(model, adapter, prompts, config.decoding, device)
    assistant = Assistant(policy, chat, config.decoding, options.compare)

    # 4. Answer.
    return _answer(assistant, prompter, prompts, config, prints)


def _answer(
    assistant: Assistant, prompter: Prompter, prompts: list[Prompt], config: GenerateConfig, prints: bool
) -> Results:
    """In one of four ways: a chat, one streamed answer, a table for --compare, or JSON Lines."""
    from nibbletune.generation import dialogue

    options = config.input
    to_stdout = prints and not options.output_file
    if prints and not prompts:
        dialogue.chat(assistant, prompter)
        return []
    if to_stdout and options.prompt:
        return [dialogue.reply(assistant, prompts[0])]

    as_they_come = dialogue.answer_all(assistant, prompts, config.decoding.batch_size)
    if to_stdout and options.compare and sys.stdout.isatty():
        results = list(as_they_come)
        dialogue.side_by_side(results, with_prompts=True)
    elif to_stdout or options.output_file:
        results = dialogue.write_lines(as_they_come, options.output_file)
    else:  # They are only returned.
        results = list(as_they_come)
    assistant.report_speed()
    return results


def generate(argv: Sequence[str] | None = None, **options: Any) -> Results:
    """Answer with these flags or keywords, as in `generate(lora_weights=RUN, prompts_file=["Hello", "Goodbye"])`.

    The prompts may be a path, a list of texts or rows, or a `datasets.Dataset`. Returns a dict for each, as in
    --output_file; with keywords alone, none is printed. Bad input raises `utils.UsageError`.
    """
    is_command = argv is not None
    with program.environment_restored():
        as_flags = keywords.with_rows_as_files(options)
        config = flags.parse(GenerateConfig, argv or (), __doc__, keywords=as_flags)
        config = preflight.check_generation(config, reads_stdin=is_command)
        with libraries.prepared(config.hub.verbose):
            return _recipe(config, prints=is_command)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(generate, argv)


if __name__ == "__main__":
    sys.exit(main())
