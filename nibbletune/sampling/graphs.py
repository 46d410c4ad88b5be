"""Decoding steps as CUDA graphs. Python launches a step's many small kernels more slowly than a GPU runs them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    """A graph for each shape of step. They share their memory, so a result holds only until the next step."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._warm: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """The result of `step`. All steps of one shape must read and write the same tensors."""
        if shape not in self._warm:  # A first run allocates and compiles, which a capture may not.
            self._warm.add(shape)
            return step()
        if shape not in self._captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # NCCL has threads too.
                self._captured[shape] = graph, step()
        graph, result = self._captured[shape]
        graph.replay()
        return result
