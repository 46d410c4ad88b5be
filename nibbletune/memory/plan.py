"""The memory plan: what a job trades for memory. `planner.py` chooses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryPlan:
    """How large a micro-batch is, which layers are recomputed, and what waits in host memory."""

    token_budget: int  # Of a micro-batch.
    checkpointed_layers: int = 0  # The first so many are recomputed in the backward pass, a long input in tiles.
    host_embedding: bool = False
    host_inputs: bool = False  # The inputs of the recomputed layers.
    host_layers: int = 0  # The frozen matrices of the first so many layers.

    def resident(self) -> "MemoryPlan":
        """The same plan with nothing in host memory."""
        return MemoryPlan(self.token_budget, self.checkpointed_layers)
