"""Try a run, an export or a hub model, in the prompt format that it was trained on.

python generate.py --prompt "Set a timer for ten minutes."        the newest finished run
python generate.py --base_model exports/NAME                      a chat, or a prompt from standard input
python generate.py --lora_weights runs/NAME --prompts_file test.csv --output_file answers.jsonl
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from nibbletune import flags, program
from nibbletune.errors import UsageError
from nibbletune.options import GenerateOptions


def generate(argv: Sequence[str]) -> None:
    options = flags.parse(GenerateOptions, argv, __doc__)
    if options.prompt is not None and options.prompts_file:
        raise UsageError("--prompt and --prompts_file conflict. Keep one.")
    if (
        options.prompts_file
        and options.output_file
        and Path(options.output_file).resolve() == Path(options.prompts_file).resolve()
    ):
        raise UsageError("--output_file would overwrite --prompts_file. Choose another.")
    prompt = options.prompt
    if prompt is None and not options.prompts_file and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    if prompt == "" or (options.output_file and not (prompt or options.prompts_file)):
        raise UsageError("there is no prompt. Give --prompt or --prompts_file, or pipe one in.")
    program.prepare_libraries(options)
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.data.messages import Conversation
    from nibbletune.generation import dialogue
    from nibbletune.generation.answerer import Answerer

    answerer = Answerer(options)
    question = Conversation([{"role": "user", "content": prompt}])
    rows = dialogue.read_prompts(options) if options.prompts_file else [(question, None)]
    answerer.load()
    if options.prompts_file or options.output_file:
        results = dialogue.answer_rows(answerer, rows)
        if options.compare and not options.output_file and sys.stdout.isatty():
            dialogue.side_by_side(results, with_prompts=True)
        else:
            dialogue.write_lines(results, options.output_file)
        answerer.report_speed()
    elif prompt:
        dialogue.reply(answerer, question)
    else:
        dialogue.chat(answerer)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(lambda: generate(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
