"""Merge an adapter into its base, and check that the result is the model that was trained.

python export_hf_checkpoint.py                                    the newest finished run
python export_hf_checkpoint.py --lora_weights runs/NAME --gguf q4_k_m q8_0 --gguf_adapter --push_to_hub USER/NAME
"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibbletune import console, files, model_cards, runs
from nibbletune.cli import flags, keywords, libraries, preflight, program
from nibbletune.errors import UsageError
from nibbletune.options import ExportConfig


def _recipe(config: ExportConfig) -> dict[str, Any]:
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    import torch

    from nibbletune.export import base_files, documents, shards
    from nibbletune.export.decoding import Decoding
    from nibbletune.export.destination import Destination
    from nibbletune.export.llama_cpp import gguf_files
    from nibbletune.export.merge import Merge, trained_precision
    from nibbletune.export.verify import Verifier, check_base
    from nibbletune.model import sampler
    from nibbletune.model.adapter_files import SavedAdapter
    from nibbletune.model.devices import default_device
    from nibbletune.model.frozen import FrozenWeights
    from nibbletune.model.precision import Precision, dtype_name
    from nibbletune.model.repository import Repository
    from nibbletune.model.source import ModelSource
    from nibbletune.upload import Content, Upload

    # 1. Check the adapter, its base, the folder and the hub, before any of the base's weights is read.
    options, hub, device = config.export, config.hub, default_device()
    gguf_files.require_programs(options)
    upload = Upload(config.upload) if config.upload.push_to_hub else None
    adapter = SavedAdapter(options.lora_weights or str(runs.newest_finished()), hub)
    if not any(tensor.any() for key, tensor in adapter.tensors.items() if "lora_B" in key or "embedding_A" in key):
        raise UsageError(
            f"the adapter in {adapter.folder} is all zeros, so a merge would change nothing. Train it first."
        )
    source = adapter.open_base(options.base_model)
    destination = Destination(options, adapter.folder, source.name)
    dtype = getattr(torch, options.dtype) if options.dtype else source.dtype
    chat = adapter.chat_format(source)
    chat.complete_template()
    if not chat.tokenizer.chat_template:
        console.notice("the adapter does not say how to prompt it, so the export gets no chat template.")
    as_trained, is_faithful = trained_precision(options, adapter, source), options.merge_into == "trained"
    target = adapter.load_without_base(source, as_trained if is_faithful else Precision(), device)
    trained = target.weights if is_faithful else adapter.attach_to(source, as_trained).weights
    bytes_per_weight = dtype.itemsize + gguf_files.bytes_per_weight(options.gguf)
    merged_bytes = target.anatomy.weight_count * bytes_per_weight + target.weights.stored.passthrough_bytes()

    with destination.staged(merged_bytes * options.merges) as folder:
        if options.merges:
            base_files.write_configs(target, folder, dtype, sampler.stop_ids(chat, source), adapter.record)
            tokenizer_name = adapter.record.get("options", {}).get("tokenizer")
            follows_file = adapter.conventions.follows_tokenizer_json
            base_files.write_tokenizer(chat, source, tokenizer_name, follows_file, folder)
        gguf = None
        if options.gguf or options.gguf_adapter:
            gguf = gguf_files.GGUFFiles(options, adapter, target, chat, destination, folder, device)
        if options.verify:
            check_base(adapter.base_mismatch(target.weights), options.verify)
        if upload:
            upload.claim(Content.MODEL if options.merges else Content.GGUF_ADAPTER)

        # 2. Merge. That reads every byte of the base, which can then be told from a damaged one.
        merge, merged = Merge(target, device), None
        if options.merges:
            console.say(f"Merging {adapter.folder} into the {options.merge_into} weights of {source.name}")
            shards.write(merge.stored_tensors(dtype), folder)
            if merge.unties:
                base_files.untie(folder)
            merged = FrozenWeights(ModelSource(Repository(str(folder), hub), source.view), Precision())
        check_base(adapter.base_mismatch(target.weights, every_byte=True), options.verify)

        # 3. Measure what was written against what was trained.
        record = documents.new_record(source.name, options.merge_into, dtype_name(dtype), chat, adapter.conventions)
        results = {"exported": destination.shown, "verified": "the adapter" if options.verify else "no"}
        verifier = Verifier(adapter, trained, chat, device) if options.verify else None
        if verifier:
            record["kl_of_fine_tune"] = verifier.effect
        if verifier and merged:
            distance = verifier.measure(merged)
            if is_faithful:
                verifier.judge(merged, distance, dtype, merge.tensor)
            else:
                verifier.judge_unmerged()
                results["verified"] = "the adapter and its base, before the merge"
            record |= distance.figures()
            results["verified" if is_faithful else "distance"] = (
                f"{distance} against the trained model, which is KL {verifier.effect:.2g} from its base"
            )

        # 4. Write and measure the GGUF files.
        entries = gguf.write(merged, verifier) if gguf else []
        record |= documents.gguf_record(entries)
        card = documents.model_card(destination.folder.name, record, adapter.record, chat, source, options.merges)
        (folder / model_cards.NAME).write_text(card, encoding="utf-8")
        record["files"] = sorted(path.name for path in folder.iterdir())
        files.write_json(folder / runs.EXPORT, record)

    if merged:
        results["try it"] = f"{program.command('generate')} --base_model {shlex.quote(destination.shown)}"
        results["decoding"] = str(Decoding.of(source.generation_config, adapter.record))
    if gguf:
        results |= gguf.serving_commands(destination.shown)
    console.summary(console.table(results))
    if entries:
        console.summary(f"\n{console.columns(documents.gguf_table(entries))}")
        documents.advise(entries)
    if upload:
        upload.push(Path(destination.shown).expanduser(), program.command("export_hf_checkpoint"))
    return record | {"output_dir": destination.shown}


def _push_only(config: ExportConfig) -> dict[str, Any]:
    from nibbletune.upload import Content, Upload

    folder = Path(str(config.export.push_only)).expanduser()
    content, upload = Content.of(folder), Upload(config.upload)
    upload.claim(content)
    upload.push(folder, program.command("export_hf_checkpoint"))
    return {"output_dir": str(folder)}


def export(argv: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    """Export with these flags or keywords, as in `export(lora_weights=RUN, gguf=["q4_k_m"])`.

    Returns what export.json holds, with `output_dir`. Bad input raises `utils.UsageError`.
    """
    with program.environment_restored():
        config = flags.parse(ExportConfig, argv, __doc__, keywords=keywords.with_rows_as_files(options))
        config = preflight.check_export(config)
        with libraries.prepared(config.hub.verbose):
            return _push_only(config) if config.export.push_only else _recipe(config)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(export, argv)


if __name__ == "__main__":
    sys.exit(main())
