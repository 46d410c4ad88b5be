"""Try a run, an export or a hub model, in the prompt format that it was trained on.

python generate.py --prompt "Set a timer for ten minutes."        the newest finished run
python generate.py --prompt "What is the total?" --image receipt.jpg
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
    from nibbletune.generation import dialogue, setup
    from nibbletune.generation.assistant import Assistant
    from nibbletune.generation.output import AnswersFile
    from nibbletune.generation.prompts import Prompter, read_tools
    from nibbletune.generation.scorer import Scorer

    # 1. Find the model and its prompt format.
    options = config.input
    device = default_device()
    source, adapter = setup.open_base(config.model, config.hub)
    if options.compare and not adapter:
        raise UsageError("--compare turns an adapter off and on, so it needs --lora_weights.")
    chat = setup.load_chat_format(options, source, adapter)
    model = setup.empty_model(config.model.bits, source, adapter, device)

    # 2. Tokenize the prompts, and try the metrics, so that a fault shows before any weight is read.
    prompter = Prompter(chat, source, read_tools(options.tools))
    prompts = prompter.read(options, config.hub, adapter.record if adapter else None)
    scorer = Scorer(options.val_metrics, prompts, prompter)

    # 3. Load the weights.
    setup.show_model(source, model, adapter, chat, options.compare)
    policy, capacity = setup.load_policy(model, adapter, chat, prompts, config.decoding, device)
    assistant = Assistant(policy, chat, config.decoding, capacity, options.compare)

    # 4. Answer, and score the answers.
    if options.output_file:
        file = AnswersFile(options.output_file, setup.job_digest(model, adapter, prompts, config))
        with file.writing() as write:
            results = dialogue.answer_all(assistant, prompts, write, file.done)
    else:
        results = _answer(assistant, prompter, prompts, config, prints)
    scorer.show(results)
    return results


def _answer(
    assistant: Assistant, prompter: Prompter, prompts: list[Prompt], config: GenerateConfig, prints: bool
) -> Results:
    """With no --output_file: a chat, one streamed answer, a table for --compare, or JSON Lines."""
    from nibbletune.generation import dialogue, output

    options = config.input
    if prints and not prompts:
        from nibbletune.generation.terminal_chat import chat

        chat(assistant, prompter, options.image)
        return []
    if prints and options.prompt:
        return [dialogue.reply(assistant, prompts[0])]

    as_table = prints and options.compare and sys.stdout.isatty()
    as_lines = prints and not as_table
    results = dialogue.answer_all(assistant, prompts, output.print_line if as_lines else lambda result: None)
    if as_table:
        dialogue.side_by_side(results, with_prompts=True)
    return results


def generate(argv: Sequence[str] | None = None, **options: Any) -> Results:
    """Answer with these flags or keywords, as in `generate(lora_weights=RUN, prompts_file=["Hello", "Goodbye"])`.

    The prompts may be a path, a list of texts or rows, or a `datasets.Dataset`. Returns a dict for each, as in
    --output_file; with keywords alone, none is printed. Bad input raises `utils.UsageError`.
    """
    is_command = argv is not None
    with program.environment_restored():
        as_flags = keywords.as_flags(options)
        config = flags.parse(GenerateConfig, argv or (), program.as_started(__doc__), keywords=as_flags)
        config = preflight.check_generation(config, reads_stdin=is_command)
        with libraries.prepared(config.hub.verbose):
            from nibbletune.devices.allocator import tuned_allocator

            with tuned_allocator():
                return _recipe(config, prints=is_command)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(generate, argv)


if __name__ == "__main__":
    sys.exit(main())
