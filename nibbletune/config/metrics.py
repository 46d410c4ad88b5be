"""The names of the built-in metrics, which options are checked against before scoring/ is imported."""

from collections.abc import Iterable

# Each one's scores.
METRICS = {
    "exact_match": ("exact_match",),
    "final_number": ("final_number",),
    "valid_json": ("valid_json",),
    "equal_json": ("equal_json",),
    "bleu": ("bleu",),
    "rouge": ("rouge1", "rouge2", "rougeL"),
    "tool_calls": ("calls_right_arguments", "calls_right_tool", "calls_valid"),
}
NO_METRIC = "none"
SHORT_ANSWER_TOKENS = 64  # Enough for a label, a number or a call.


def user_functions(metrics: Iterable[str]) -> list[str]:
    """Those of --val_metrics or --reward_funcs that are not built in."""
    return [name for name in metrics if name not in (*METRICS, NO_METRIC)]
