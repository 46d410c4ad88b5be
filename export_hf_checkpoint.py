"""Merge an adapter into its base, and check that the result is the model that was trained.

python export_hf_checkpoint.py                                    the newest finished run
python export_hf_checkpoint.py --lora_weights runs/NAME --gguf q4_k_m q8_0 --gguf_adapter --push_to_hub USER/NAME
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibbletune.cli import keywords, libraries, preflight, program
from nibbletune.config import flags
from nibbletune.config.options import ExportConfig
from nibbletune.io import console


def _export(config: ExportConfig) -> dict[str, Any]:
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.export import base_files, documents, outputs
    from nibbletune.export.job import prepare_export
    from nibbletune.export.llama_cpp import gguf_files
    from nibbletune.export.merge import Merge
    from nibbletune.export.verify import Verifier
    from nibbletune.runs.upload import Content, Upload

    options = config.export
    gguf_files.require_programs(options)
    upload = Upload(config.upload) if config.upload.push_to_hub else None
    job = prepare_export(config)

    weight_bytes = job.weight_bytes(outputs.bytes_per_weight(options))
    with job.destination.staged(weight_bytes) as folder:
        # 1. Write the small files. Whatever can be refused is refused now, before the long work.
        if options.merges:
            base_files.write(job, folder)
        for_servers = outputs.Outputs(job, folder)
        if options.verify:
            job.check_base(every_byte=False)
        if upload:
            upload.claim(Content.MODEL if options.merges else Content.GGUF_ADAPTER)

        # 2. Merge. That reads every byte of the base, which can then be told from a damaged one.
        merge = Merge(job.model, job.device)
        merged = None
        if options.merges:
            console.say(f"Merging {job.adapter.folder} into the {options.merge_into} weights of {job.source.name}")
            merged = merge.write(folder, job.dtype)
        job.check_base(every_byte=True)

        # 3. Measure what was written against what was trained. Then quantize, write and measure the files for servers.
        verifier = Verifier(job) if options.verify else None
        distance = None
        if verifier and merged:
            distance = verifier.verify_merge(merged, unrounded=merge.tensor)
        entries = for_servers.write(merged, verifier)

        # 4. Write the model card and the record.
        fine_tune_kl = verifier.fine_tune_kl if verifier else None
        measured = documents.Measurements(fine_tune_kl, distance, entries)
        record = documents.write(job, measured, folder)

    output_dir = job.destination.output_dir
    documents.show_summary(job, measured, for_servers.serving_commands())
    if upload:
        upload.push(Path(output_dir).expanduser(), program.command("export_hf_checkpoint"))
    return record | {"output_dir": output_dir}


def _push_only(config: ExportConfig) -> dict[str, Any]:
    from nibbletune.runs.upload import Content, Upload

    folder = Path(str(config.export.push_only)).expanduser()
    content = Content.of(folder)
    upload = Upload(config.upload)
    upload.claim(content)
    upload.push(folder, program.command("export_hf_checkpoint"))
    return {"output_dir": str(folder)}


def export(argv: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    """Export with these flags or keywords, as in `export(lora_weights=RUN, gguf=["q4_k_m"])`.

    Returns what export.json holds, with `output_dir`. Bad input raises `utils.UsageError`.
    """
    with program.environment_restored():
        config = flags.parse(ExportConfig, argv, program.as_started(__doc__), keywords=keywords.as_flags(options))
        config = preflight.check_export(config)
        with libraries.prepared(config.hub.verbose):
            return _push_only(config) if config.export.push_only else _export(config)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(export, argv)


if __name__ == "__main__":
    sys.exit(main())
