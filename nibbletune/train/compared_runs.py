"""--compare: an evaluation of each of some finished runs, all on the same rows."""

from pathlib import Path

from nibbletune.cli import preflight
from nibbletune.config.options import TrainConfig
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.runs import folders
from nibbletune.runs.stored import read_record

HEADING = "A comparison of"  # Of its report.
_DEFAULT_FOLDER = "runs/comparison"
_FOR_ONE_RUN = ("lora_weights", "resume_from_checkpoint", "score_rows", "dump_examples", "push_to_hub", "dry_run")


class ComparedRuns:
    """The config of each run's evaluation, and the folder for the report. Creating one checks them all."""

    def __init__(self, config: TrainConfig) -> None:
        names = config.evaluation.compare
        if len(set(names)) < 2:
            raise UsageError("--compare takes two runs or more. --do_train False --lora_weights RUN scores one.")
        for name in _FOR_ONE_RUN:
            if config.as_dict()[name]:
                raise UsageError(f"--{name} is for one run, so it conflicts with --compare. Leave it out.")
        self.config = config
        self.folder = Path(config.output.output_dir or _DEFAULT_FOLDER).expanduser()
        self._check_folder()
        with console.each_notice_once():
            self.configs = {name: self._config_of(name) for name in names}

    def _config_of(self, run: str) -> TrainConfig:
        record = read_record(Path(run).expanduser())
        if not record:
            raise UsageError(f"--compare takes run folders, and {run} is none. Check the path.")
        valid_path = self.config.evaluation.valid_path
        if valid_path and Path(valid_path).resolve() == Path(record.config.data.data_path or "").resolve():
            console.notice(f"{run} was trained on {valid_path}, so its scores there are too good.")
        given = (self.config.given | {"lora_weights", "do_train"}) - {"output_dir"}
        evaluation = self.config.updated(lora_weights=run, do_train=False, output_dir=None, given=given)
        return preflight.check_training(evaluation)

    def _check_folder(self) -> None:
        if self.folder.is_file():
            raise UsageError(f"--output_dir {self.folder} is a file. Name a folder.")
        if folders.holds_other_work(self.folder, HEADING):
            raise UsageError(
                f"{self.folder} holds a run or a report that is no comparison's. Choose another --output_dir."
            )
