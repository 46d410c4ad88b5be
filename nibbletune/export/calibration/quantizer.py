"""Quantizing a merged model in one pass over it. Each layer runs on all calibration tokens, and is then rounded."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.export.calibration.feedback import Feedback
from nibbletune.export.calibration.hessians import Hessian, LayerInputs
from nibbletune.export.calibration.texts import Calibration
from nibbletune.export.streaming import StreamedModel
from nibbletune.formats.codec import Encoded, concatenated
from nibbletune.formats.grids import GridFormat
from nibbletune.io import bars

_ROWS_AT_ONCE = 4096


class Wanted(NamedTuple):
    """A weight that some file needs in some format."""

    name: str
    target: GridFormat
    columns: Tensor | slice = slice(None)  # The order of its inputs in that file.


class QuantizedWeights:
    """They wait on disk for the files' writers. A stack is one matrix, with its experts one below the other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[tuple[str, GridFormat], Path] = {}

    def put(self, wanted: Wanted, encoded: Encoded) -> None:
        path = self._folder / str(len(self._paths))
        save_file({name: tensor.contiguous() for name, tensor in encoded.items()}, path)
        self._paths[wanted.name, wanted.target] = path

    def get(self, name: str, target: GridFormat) -> Encoded:
        return load_file(self._paths[name, target], backend="pread")


class Quantizer:
    """Every layer sees the inputs that the unquantized model gives it, so one pass serves all formats."""

    def __init__(
        self, merged: FrozenWeights, wanted: Collection[Wanted], results: QuantizedWeights, device: torch.device
    ) -> None:
        self.merged = merged
        self.anatomy = merged.anatomy
        self.results = results
        self.device = device
        self.inputs = LayerInputs()
        self.waiting: dict[str, list[Wanted]] = {}
        for each in {(each.name, each.target): each for each in wanted}.values():
            self.waiting.setdefault(each.name, []).append(each)

    def run(self, calibration: Calibration) -> None:
        anatomy = self.anatomy
        streamed = StreamedModel.of(self.merged, self.device)
        but_the_head = {unit: names for unit, names in streamed.units.items() if unit != anatomy.head}
        with (
            replace(streamed, units=but_the_head).as_policy(calibration.optimizations, calibration.gallery) as policy,
            bars.counting("Quantizing the layers", len(anatomy.layers) + 1) as count,
            ExitStack() as hooks,
        ):
            for layer in anatomy.layers:
                for hook in self._hooks(policy.module, layer, count):
                    hooks.enter_context(hook)
            head_inputs = Hessian(anatomy.shapes[f"{anatomy.head}.weight"][1], self.device)
            head_inputs.add(policy.hidden_states(calibration.batch()))
            self._quantize(anatomy.names_of(f"{anatomy.head}.weight"), head_inputs)
            self._quantize_the_rest()
            count(1)

    def _hooks(self, model: Any, layer: str, count: Callable[[int], None]) -> Iterator[Any]:
        for name in self.anatomy.units[layer]:
            module = model.get_submodule(name.rpartition(".")[0])
            if name in self.anatomy.stacks and not name.endswith("down_proj"):
                yield module.register_forward_pre_hook(partial(self._before_experts, name), with_kwargs=True)
            elif name in self.waiting and name not in self.anatomy.stacks:
                yield module.register_forward_pre_hook(partial(self._before_linear, name))
        yield model.get_submodule(layer).register_forward_hook(partial(self._after_layer, model, layer, count))

    def _before_linear(self, name: str, linear: Any, arguments: tuple[Tensor, ...]) -> None:
        self.inputs.record(name, arguments[0])

    def _before_experts(self, name: str, experts: Any, arguments: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        x, chosen, *_ = *arguments, *named.values()
        self.inputs.record_experts(name, x, chosen)

    def _after_layer(self, model: Any, layer: str, count: Callable[[int], None], *_: object) -> None:
        inputs = self.inputs
        self.inputs = LayerInputs()
        for hessian in dict.fromkeys(inputs.hessians.values()):
            self._quantize([name for name, its_own in inputs.hessians.items() if its_own is hessian], hessian)
        for up_name in inputs.hessians.keys() & self.anatomy.stacks.keys():
            experts = up_name.rpartition(".")[0]
            hessians = inputs.of_each_expert(up_name, self.merged.original(up_name), model.get_submodule(experts))
            self._quantize_each_expert(f"{experts}.down_proj", hessians)
        count(1)

    def _quantize(self, names: list[str], hessian: Hessian) -> None:
        """These weights all read the Hessian's input."""
        names = [name for name in names if name in self.waiting]
        if not names:
            return
        feedback = Feedback(hessian)
        for name in names:
            weight = self.merged.original(name).flatten(0, -2)
            for wanted in self.waiting.pop(name):
                self.results.put(wanted, feedback.quantize(weight, wanted.target, wanted.columns))

    def _quantize_the_rest(self) -> None:
        """An embedding of its own has no inputs to go by."""
        for name, all_wanted in self.waiting.items():
            weight = self.merged.original(name).flatten(0, -2)
            for wanted in all_wanted:
                pieces = (rows[:, wanted.columns].to(self.device) for rows in weight.split(_ROWS_AT_ONCE))
                self.results.put(wanted, concatenated(list(map(wanted.target.nearest, pieces))))

    def _quantize_each_expert(self, name: str, hessians: Iterator[Hessian]) -> None:
        if name not in self.waiting:
            return
        all_wanted = self.waiting.pop(name)
        by_expert = []
        for weight, hessian in zip(self.merged.original(name), hessians, strict=True):
            feedback = Feedback(hessian)
            by_expert.append([feedback.quantize(weight, wanted.target, wanted.columns) for wanted in all_wanted])
        for wanted, pieces in zip(all_wanted, zip(*by_expert, strict=True), strict=True):
            self.results.put(wanted, concatenated(pieces))
