"""What an export writes for servers beyond the merged model: GGUF files, a GGUF adapter, compressed-tensors."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from nibbletune.base.frozen import FrozenWeights
from nibbletune.export.calibration.quantizer import QuantizedWeights, Wanted
from nibbletune.export.held_out import HeldOut
from nibbletune.export.scorer import Scorer
from nibbletune.export.streaming import StreamedModel
from nibbletune.export.verify import Verifier

FileEntry = dict[str, Any]  # One file's type, name, size and figures, as export.json has them.


class Checks(NamedTuple):
    """What a file is measured with."""

    verifier: Verifier
    held_out: HeldOut | None
    scorer: Scorer | None

    def distances(self, name: str, model: StreamedModel, is_lossy: bool) -> FileEntry:
        """On the built-in texts and on the held-out rows. It fails the export if the file is broken."""
        distance = self.verifier.measure(model)
        self.verifier.judge_file(name, distance, is_lossy)
        return self.verifier.figures(distance) | (self.held_out.distance(model) if self.held_out else {})

    def scores_without_server(self, path: Path) -> FileEntry:
        scores = self.scorer.scores_of(path) if self.scorer else {}
        return {"answered_by": "nibbletune"} | scores if scores else {}


class ServerFiles(ABC):
    """One kind of them. Creating it refuses what cannot be written. `merged` is None if nothing is merged."""

    @property
    def needs_calibration(self) -> bool:
        return False

    def wanted(self, merged: FrozenWeights) -> list[Wanted]:
        """The weights that it needs quantized with data."""
        return []

    @abstractmethod
    def write(self, merged: FrozenWeights | None, quantized: QuantizedWeights) -> None: ...

    @abstractmethod
    def entries(self, merged: FrozenWeights | None, checks: Checks | None) -> list[FileEntry]:
        """One for each file that it has written. With `checks`, they are measured."""

    @abstractmethod
    def serving_commands(self) -> dict[str, str]:
        """Rows for the summary."""
