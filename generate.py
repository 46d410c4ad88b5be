"""Try a run, an export or a hub model, in the prompt format that it was trained on.

python generate.py --prompt "Set a timer for ten minutes."        the newest finished run
python generate.py --base_model exports/NAME                      a chat, or a prompt from standard input
python generate.py --lora_weights runs/NAME --prompts_file test.csv --output_file answers.jsonl
"""

import sys
from collections.abc import Sequence
from typing import Any

from nibbletune.cli import keywords, libraries, preflight, program
from nibbletune.config import flags
from nibbletune.config.options import GenerateConfig
from nibbletune.io import console
from nibbletune.io.errors import UsageError

_CHAT_TOKENS = 4096  # Room on the GPU for a chat, whose length is not known yet.


def _recipe(config: GenerateConfig, shows: bool) -> list[dict[str, Any]]:
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.data.messages import Conversation
    from nibbletune.devices.selection import default_device
    from nibbletune.generation import dialogue, setup
    from nibbletune.generation.assistant import Assistant
    from nibbletune.generation.prompts import Prompter, read_tools

    # 1. Check the model and the prompts, before any weight is read.
    options, device = config.input, default_device()
    source, adapter = setup.open_base(config.model, config.hub)
    if options.compare and not adapter:
        raise UsageError("--compare turns an adapter off and on, so it needs --lora_weights.")
    chat = setup.load_chat_format(options, source, adapter)
    model = setup.empty_model(config.model.bits, source, adapter, device)
    prompter, prompts = Prompter(chat, source, read_tools(options.tools)), []
    if options.prompts_file:
        prompts = prompter.read(options, config.hub)
    elif options.prompt:
        prompts = [prompter.prompt(Conversation([{"role": "user", "content": options.prompt}]))]

    # 2. Load it.
    with_adapter = f" + {adapter.folder}" if adapter else ""
    console.say(f"{source.name} ({model.precision.bits}-bit){with_adapter}, prompt type {chat.settings.prompt_type}")
    if options.compare and (replaced := len(model.weights.replacements)):
        console.notice(f"the base's answers also use {replaced} tensors that were trained whole.")
    lengths = sorted(len(prompt.ids) + config.decoding.max_new_tokens for prompt in prompts) or [_CHAT_TOKENS]
    policy = setup.load_policy(model, adapter, min(len(lengths), config.decoding.batch_size), lengths[-1], device)
    assistant = Assistant(policy, chat, config.decoding, options.compare)

    # 3. Answer.
    if shows and not prompts:
        dialogue.chat(assistant, prompter)
        return []
    if shows and options.prompt and not options.output_file:
        return [dialogue.reply(assistant, prompts[0])]
    results = dialogue.answer_all(assistant, prompts, config.decoding.batch_size)
    if shows and options.compare and not options.output_file and sys.stdout.isatty():
        dialogue.side_by_side(answered := list(results), with_prompts=True)
    else:
        answered = dialogue.write_lines(results, options.output_file) if shows or options.output_file else list(results)
    assistant.report_speed()
    return answered


def generate(argv: Sequence[str] | None = None, **options: Any) -> list[dict[str, Any]]:
    """Answer with these flags or keywords, as in `generate(lora_weights=RUN, prompts_file=["Hello", "Goodbye"])`.

    The prompts may be a path, a list of texts or rows, or a `datasets.Dataset`. Returns a dict for each, as in
    --output_file; with keywords alone, none is printed. Bad input raises `utils.UsageError`.
    """
    with program.environment_restored():
        config = flags.parse(GenerateConfig, argv or (), __doc__, keywords=keywords.with_rows_as_files(options))
        config = preflight.check_generation(config, reads_stdin=argv is not None)
        with libraries.prepared(config.hub.verbose):
            return _recipe(config, shows=argv is not None)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(generate, argv)


if __name__ == "__main__":
    sys.exit(main())
