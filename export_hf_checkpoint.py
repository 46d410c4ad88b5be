"""Merge an adapter into its base, and check that the result is the model that was trained.

python export_hf_checkpoint.py                                    the newest finished run
python export_hf_checkpoint.py --lora_weights runs/NAME --gguf q8_0
"""

import shlex
import sys
from collections.abc import Sequence

from nibbletune import console, files, flags, program, runs
from nibbletune.options import ExportOptions


def export(argv: Sequence[str]) -> None:
    options = flags.parse(ExportOptions, argv, __doc__)
    program.prepare_libraries(options)
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.export import documents, shards
    from nibbletune.export.gguf_model import GGUFModel
    from nibbletune.export.job import Job
    from nibbletune.export.verify import Verifier
    from nibbletune.model.base import Base, save_tokenizer

    job = Job(options)
    record, results = job.record(), {"exported": job.shown_folder}
    with files.exclusive(job.folder), files.staged(job.folder) as staging:
        job.check_folder()
        staging.mkdir()
        save_tokenizer(job.encoder.tokenizer, staging, options)
        gguf = GGUFModel(options.gguf, job.merge, staging) if options.gguf else None
        job.check_base()

        console.say(f"Merging {job.adapter.folder} into the {options.merge_into} weights of {job.base.name}")
        shards.write(job.merge.stored_tensors(job.dtype), staging)
        job.write_configs(staging)
        merged = Base(str(staging), options)

        verifier = Verifier(job.adapter, job.trained, job.encoder, job.device) if options.verify else None
        results["verified"] = "no"
        if verifier:
            distance = verifier.measure(merged)
            if options.merge_into == "trained":
                verifier.judge(distance, job.dtype)
            record |= distance.figures() | {"kl_of_fine_tune": verifier.effect}
            results["verified"] = (
                f"{distance} against the trained model, which is KL {verifier.effect:.2g} from its base"
            )

        if gguf:
            path = staging / f"{job.folder.name}.{options.gguf}.gguf"
            console.say(f"Writing {path.name}")
            gguf.write(path, merged, job.encoder)
            (staging / "Modelfile").write_text(documents.modelfile(path.name, job.encoder), encoding="utf-8")
            results["gguf"] = path.name
            if verifier:
                distance = verifier.measure(merged, gguf.reader(path))
                if options.merge_into == "trained":
                    verifier.judge_gguf(distance)
                record |= distance.figures("gguf_")
                results["gguf"] += f": {distance}"

        card = documents.model_card(job.folder.name, record, job.adapter.record, job.encoder)
        (staging / "README.md").write_text(card, encoding="utf-8")
        files.write_json(staging / runs.EXPORT, record | {"files": sorted(path.name for path in staging.iterdir())})
    results["try it"] = f"{program.command('generate')} --base_model {shlex.quote(job.shown_folder)}"
    console.result(console.table(results))


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(lambda: export(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
