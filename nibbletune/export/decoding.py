"""How servers are told to choose tokens. Left alone, each samples with a temperature and a penalty of its own."""

from dataclasses import dataclass
from typing import Any

from nibbletune.config.metrics import SHORT_ANSWER_TOKENS
from nibbletune.runs.record import RunRecord

_SMALLEST_CONTEXT = 4096  # Ollama's own on a small machine.
_UNKNOWN_ROW_TOKENS = 4096  # For an adapter that does not say how long its rows were.


@dataclass(frozen=True)
class Decoding:
    """The settings that choose each token of an answer. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, base_settings: dict[str, Any], run: RunRecord | None) -> "Decoding":
        """Greedy for short answers, and otherwise what transformers makes of the base's generation_config.json."""
        if has_short_answers(run):
            return cls()
        settings = {name: value for name, value in base_settings.items() if value is not None}
        penalty = settings.get("repetition_penalty", 1.0)
        if not settings.get("do_sample"):
            return cls(repetition_penalty=penalty)
        return cls(
            temperature=settings.get("temperature", 1.0),
            top_k=settings.get("top_k", 50),
            top_p=settings.get("top_p", 1.0),
            min_p=settings.get("min_p", 0.0),
            repetition_penalty=penalty,
        )

    def __str__(self) -> str:
        greedy = Decoding()
        if self == greedy:
            return "greedy"
        changed = [f"{name} {value:g}" for name, value in vars(self).items() if value != getattr(greedy, name)]
        return f"the base's own: {', '.join(changed)}"


def has_short_answers(run: RunRecord | None) -> bool:
    """Whether the run's answers are such as labels, numbers or calls. Sampling can only spoil their one right form."""
    if run is None:
        return False
    is_scored_exactly = "exact_match" in (*run.config.evaluation.val_metrics, *run.config.objective.reward_funcs)
    return is_scored_exactly or 0 < (run.answer_tokens or 0) <= SHORT_ANSWER_TOKENS


def for_transformers(base_settings: dict[str, Any], run: RunRecord | None) -> dict[str, Any]:
    """The content of generation_config.json."""
    if not has_short_answers(run):
        return base_settings
    settings = {name: value for name, value in base_settings.items() if name != "repetition_penalty"}
    if settings.get("temperature") == 0:  # transformers refuses to sample with it.
        del settings["temperature"]
    # Sampling from the top 1 is greedy in vLLM too, which does not read `do_sample`.
    return settings | {"do_sample": True, "top_k": 1, "_from_model_config": False}


def context_length(run: RunRecord | None, model_context: int | None) -> int:
    """A power of two that holds the longest trained row, and a quarter more."""
    longest = run.longest_example if run and run.longest_example else _UNKNOWN_ROW_TOKENS
    power_of_two = 1 << (longest + longest // 4).bit_length()
    context = max(_SMALLEST_CONTEXT, power_of_two)
    return min(context, model_context) if model_context else context
