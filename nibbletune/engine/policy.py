"""One rank's loaded model: log-probabilities of a batch's labels, and completions of prompts."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nibbletune.data import packing
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.packing import Batch
from nibbletune.devices import allocator
from nibbletune.devices.copies import on_device_of
from nibbletune.formats.layers import PIECE_BYTES, QuantizedLinear
from nibbletune.kernels import loss
from nibbletune.kernels.divergence import LogitTiles, kl_divergence
from nibbletune.kernels.fast_path import FastPath, Optimization
from nibbletune.kernels.patching import forwards_replaced
from nibbletune.memory.offload import Offloader
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.recompute import recompute_first
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.sampling.requests import Capacity, Completion, OnCompletion, Request, SamplingSettings
from nibbletune.sampling.sampler import OwnLoop, Sampler
from nibbletune.vision.sight import Sight


class Logprobs(NamedTuple):
    """An entry for each of a batch's labels."""

    values: Tensor
    is_likeliest: Tensor  # Whether the model would have chosen that token.


class PairLogprobs(NamedTuple):
    """A row for each of a batch's groups, and a column each for its chosen and its rejected answer."""

    groups: list[Group]
    logprobs: Tensor  # Summed over the answer.
    lengths: Tensor  # 0 where a group lacks that side.

    def per_token(self) -> Tensor:
        return self.logprobs / self.lengths.clamp(min=1)


class Policy:
    """The model that is trained or asked. It runs one batch at a time, and knows nothing of ranks."""

    def __init__(
        self, model: AdaptedModel, device: torch.device, offloader: Offloader | None = None, sight: Sight | None = None
    ) -> None:
        """`model` is loaded. If part of it went to host memory on the way, `offloader` has that.

        Only with `sight` may batches and prompts have pictures.
        """
        self.sight = sight
        self.model = model
        self.module = model.module
        self.device = device
        self.offloader = offloader or Offloader(model, device)
        self.fast_path = FastPath(model, device, self.offloader.copier)
        self.own_loop: OwnLoop | None = None  # The sampler's, once it has passed its check.
        self.dequantized_layers = 0
        self._reference: dict[str, Tensor] = {}

    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Logprobs:
        """Run the model, and get the log-probability of each label. The gradient flows through these."""
        if Optimization.LOSS in self.fast_path.enabled:  # A few tokens' logits at a time, and only the labels'.
            label_logprobs = partial(
                loss.label_logprobs,
                labels=batch.labels,
                transform=self.logit_transform.at_temperature(temperature),
                tile_tokens=self.fast_path.tile_tokens,
            )
            values, _ = self.replacing_head(batch, label_logprobs)
            return Logprobs(*values)
        logits = _at_labels(batch, self._forward(batch)).float() / temperature
        labels = on_device_of(logits, batch.labels)
        return Logprobs(-F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels)

    def pair_logprobs(self, batch: Batch) -> PairLogprobs:
        """`logprobs`, summed over each group's chosen and its rejected answer."""
        values = self.logprobs(batch).values
        indices, group_of_label = np.unique(batch.group_of_label, return_inverse=True)
        groups = [batch.groups[index] for index in indices]
        places = zip(group_of_label, batch.sequence_of_label, strict=True)
        cell_of_label = np.array([2 * group + groups[group].sides[sequence] for group, sequence in places], np.int64)
        # A masked sum, since a GPU's index_add adds in no fixed order.
        cells = torch.arange(2 * len(groups), device=values.device)
        is_in_cell = on_device_of(values, cell_of_label) == cells[:, None]
        return PairLogprobs(groups, (values * is_in_cell).sum(1).view(-1, 2), is_in_cell.sum(1).view(-1, 2))

    def candidate_logprobs(self, batch: Batch, candidates: np.ndarray) -> Tensor:
        """`candidates` has a row of tokens for each label. Their log-probabilities, and last that of all others."""
        if Optimization.LOSS in self.fast_path.enabled:
            compute = partial(loss.candidate_logprobs, candidates=candidates, transform=self.logit_transform)
            logprobs, _ = self.replacing_head(batch, compute)
            return logprobs
        logits = _at_labels(batch, self._forward(batch)).float()
        columns = on_device_of(logits, candidates)
        others = logits.scatter(1, columns, -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([logits.gather(1, columns), others], 1).log_softmax(1)

    def logits(self, batch: Batch, tokens: list[int]) -> Tensor:
        """These tokens' logits, wherever the batch has a label."""
        if Optimization.LOSS in self.fast_path.enabled:
            chosen_logits = partial(loss.chosen_logits, tokens=tokens, transform=self.logit_transform)
            logits, _ = self.replacing_head(batch, chosen_logits)
            return logits
        return _at_labels(batch, self._forward(batch))[:, tokens].float()

    def hidden_states(self, batch: Batch) -> Tensor:
        """The head's input, wherever the batch has a label."""
        hidden, _ = self.replacing_head(batch, lambda hidden, head: hidden)
        return hidden

    def logit_tiles(self, hidden: Tensor, temperature: float) -> LogitTiles:
        """The logits that the head makes of `hidden_states`, a part of the vocabulary at a time."""
        head = self.module.get_output_embeddings()
        return loss.logit_tiles(hidden, head, self.logit_transform.at_temperature(temperature))

    def divergence(
        self, batch: Batch, other: LogitTiles, vocabulary: int, is_reverse: bool, temperature: float
    ) -> Tensor:
        """KL(other, policy) at each label, or with `is_reverse` KL(policy, other), over the first so many tokens."""
        if Optimization.LOSS in self.fast_path.enabled:
            outputs = self.hidden_states(batch)
            own = self.logit_tiles(outputs, temperature)
            width = loss.tile_width(outputs, vocabulary)
        else:
            outputs = _at_labels(batch, self._forward(batch)).float() / temperature
            own = partial(_columns, outputs)
            width = vocabulary

        def beside_own(tokens: slice) -> Tensor:
            return other(tokens).to(outputs.device)

        first, second = (own, beside_own) if is_reverse else (beside_own, own)
        return kl_divergence(first, second, vocabulary, width)

    def sample(
        self, requests: list[Request], settings: SamplingSettings, capacity: Capacity, on_completion: OnCompletion
    ) -> list[Completion]:
        with self.inference_mode(), allocator.reusing_at_least(PIECE_BYTES):
            own_loop = self.own_loop
            if own_loop and self.offloader.holds_weights:  # A plan may have offloaded them since the check.
                own_loop = own_loop._replace(replays=False)
            sampler = Sampler(self.model, self.device, own_loop, self.sight)
            return sampler.generate(requests, settings, capacity, on_completion)

    def batches(self, groups: list[Group], budget: int, at_most: int | None = None) -> list[Batch]:
        """Micro-batches of up to `budget` tokens and `at_most` groups: packed if possible, else padded."""
        if Optimization.PACKING in self.fast_path.enabled:
            return packing.pack(groups, budget, at_most, share=Optimization.PREFIXES in self.fast_path.enabled)
        return packing.pad(groups, budget, at_most)

    def filler(self) -> Batch:
        """A batch with no labels, for a rank that must keep in step with the others."""
        untrained = TokenSequence(np.zeros(2, np.int32), np.zeros(2, bool))
        return self.batches([Group(untrained)], 2)[0]

    def apply_plan(self, plan: MemoryPlan) -> None:
        """Recompute and offload as the plan says. Weights that are in host memory stay there."""
        for unit in self.model.anatomy.units:
            self.offloader.offload(unit, plan)
        self.fast_path.recomputed_layers = plan.checkpointed_layers
        to_host = self.offloader.copier if plan.host_inputs else None
        recompute_first(self.model.layers, plan.checkpointed_layers, to_host)
        # A tower has many patches for each token, so none of its layers keeps its activations.
        tower_layers = self.model.tower_layers()
        recompute_first(tower_layers, len(tower_layers), to_host=None)

    def keep_dequantized(self, layers: int) -> None:
        """Let the first so many layers keep dequantized copies of their weights, and free those that are kept now."""
        affected = self.model.layers[: max(layers, self.dequantized_layers)]
        self.dequantized_layers = layers
        for index, layer in enumerate(affected):
            for module in layer.modules():
                if isinstance(module, QuantizedLinear):
                    module.keep_dequantized(index < layers)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """For inference that runs no pack. Of the fast path, only dequantizing and copying stay on.

        Training's dequantized weights make way, since the sampler has copies of its own.
        """
        kept = self.fast_path.enabled & {Optimization.COMPILED, Optimization.STREAMS}
        dequantized_layers = self.dequantized_layers
        self.keep_dequantized(0)
        try:
            with self.fast_path.using(kept), torch.no_grad(), self.model.precision.autocast(self.device):
                self.module.eval()
                yield
        finally:
            self.keep_dequantized(dequantized_layers)

    def adapter_off(self) -> AbstractContextManager[None]:
        """Run as the base, but for any of its own biases that have been trained."""
        return self.model.peft.disable_adapter()

    def freeze_reference(self) -> None:
        """From now on, `as_reference` gives the model as it is at this moment. That takes one copy of the adapter."""
        self._reference = {key: value.clone() for key, value in self.model.adapter_values.items()}

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run as the frozen model; or, if there is none, as the base."""
        if not self._reference:
            with self.adapter_off():
                yield
            return
        parameters = adapters.parameters(self.module)
        try:
            for key, parameter in parameters.items():
                parameter.data = self._reference[key]
            yield
        finally:
            for key, parameter in parameters.items():
                parameter.data = self.model.adapter_values[key]

    def remove_base_dropout(self) -> None:
        """Set the base's dropout rates to 0. In some models, evaluation mode would also cut the experts' gradient."""
        for name, module in self.module.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            _zero_dropout_rates(module)
            config = getattr(module, "config", None)
            if isinstance(config, PreTrainedConfig):
                _zero_dropout_rates(config)

    @cached_property
    def logit_transform(self) -> loss.LogitTransform:
        return loss.LogitTransform.of(self.model.source.text_config)

    def replacing_head(self, batch: Batch, compute: Callable[[Tensor, nn.Module], Any]) -> tuple[Any, Tensor]:
        """Run the model with `compute(hidden states at the labels, head)` in its head's place.

        The model gets `loss.TRIAL_LOGITS` back. Returns the result of `compute`, and what the model made of those.
        """
        head = self.module.get_output_embeddings()
        results = []

        def forward(hidden: Tensor) -> Tensor:
            with torch.autocast(hidden.device.type, enabled=False):
                results.append(compute(_at_labels(batch, hidden), head))
            return on_device_of(hidden, loss.TRIAL_LOGITS.copy())

        with forwards_replaced({head: forward}):
            returned = self._forward(batch)
        return results[0], returned

    def _forward(self, batch: Batch) -> Tensor:
        to_device = partial(on_device_of, torch.empty(0, device=self.device))
        inputs = {"input_ids": to_device(batch.input_ids), "use_cache": False}
        if batch.positions is not None:
            inputs["position_ids"] = to_device(batch.positions[None])
        if self.sight:
            ids = batch.input_ids
            positions = np.arange(ids.shape[1]) if batch.positions is None else batch.positions
            inputs |= self.sight.inputs(ids, positions + batch.sums_before(self.sight.shifts(ids)))
        # Given no mask, transformers would guess a pack's boundaries from its positions.
        mask = np.ones_like(batch.input_ids) if batch.attention_mask is None else batch.attention_mask
        with self.fast_path.running(batch), self.model.precision.autocast(self.device):
            return self.module(**inputs, attention_mask=to_device(mask)).logits


def _at_labels(batch: Batch, values: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, on_device_of(values, batch.label_at))


def _columns(logits: Tensor, tokens: slice) -> Tensor:
    return logits[:, tokens]


def _zero_dropout_rates(owner: object) -> None:
    for key, value in vars(owner).items():
        if isinstance(value, float) and re.search("drop|jitter", key):
            setattr(owner, key, 0.0)
