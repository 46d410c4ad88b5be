"""Other tools' flags that make one of our options together, and so are read together."""

import os
import typing
from contextlib import suppress
from pathlib import Path

from nibbletune.config.flags import Setting, boolean, items
from nibbletune.config.gpus import Machine
from nibbletune.config.options import GROUP_SIZE, GRPOLoss
from nibbletune.config.other_tools import trl
from nibbletune.config.other_tools.aliases import ACCUMULATION, FOUR_BIT_FLAGS, LOSS_FLAGS, METHOD_FLAGS, PER_DEVICE
from nibbletune.config.other_tools.rules import Words, notice_no_effect, spellings, text_of
from nibbletune.io import console
from nibbletune.io.errors import UsageError

TRAINER_BATCH_SIZE = 8  # Trainer's default, for each device.
_OBJECTIVE_OF_LOSS = {"sigmoid": "dpo", "nll": "sft", "chunked_nll": "sft"}


def rank_count(flags: Words) -> int:
    """The ranks that share a step: those that --plan_for would start, or else the launcher's."""
    machine = text_of(flags, "plan_for")
    if not machine:
        return int(os.environ.get("WORLD_SIZE", "1"))
    return Machine.named(machine).ranks(boolean(flags.get("split_layers", ["False"]), "split_layers"))


def examples_per_prompt(all_flags: Words) -> int:
    """In GRPO, TRL's and Axolotl's batch sizes count completions, where ours counts prompts."""
    return _count(all_flags, "num_generations", default=GROUP_SIZE) if _is_grpo(all_flags) else 1


def _is_grpo(all_flags: Words) -> bool:
    return any(text_of(all_flags, flag).lower() == "grpo" for flag in ("objective", trl.COMMAND, *METHOD_FLAGS))


def batch_size(flags: Words, all_flags: Words) -> list[Setting]:
    """--batch_size, as examples per device x accumulation steps x ranks."""
    per_device = {flag: _count(flags, flag, default=1) for flag in PER_DEVICE if flag in flags}
    if ACCUMULATION in flags and not per_device:
        if "batch_size" in flags:
            raise UsageError(
                f"--batch_size is already the whole step, so it conflicts with --{ACCUMULATION}. Keep one."
            )
        per_device = {ACCUMULATION: _count(flags, "micro_batch_size", default=TRAINER_BATCH_SIZE)}
    accumulated = _count(flags, ACCUMULATION, default=1)
    ranks = rank_count(flags)
    group_size = examples_per_prompt(all_flags)

    settings = []
    for flag, examples in per_device.items():
        total, left_over = divmod(examples * accumulated * ranks, group_size)
        product = f"{examples} per device x {accumulated} accumulated x {console.counted(ranks, 'rank')}"
        if left_over:
            raise UsageError(
                f"{product} is no multiple of the {group_size} completions that a prompt has. Give the prompts of a "
                f"step as --batch_size, in place of --{flag}."
            )
        if group_size > 1:
            product += f", over {group_size} completions a prompt"
        console.notice(f"--batch_size is {total}: {product}. The memory plan splits a step into micro-batches.")
        settings.append(Setting("batch_size", [str(total)], flag))
    return settings


def _count(flags: Words, flag: str, default: int) -> int:
    word = text_of(flags, flag, str(default))
    if not word.isdecimal() or int(word) < 1:
        raise UsageError(f"--{flag} takes a whole number from 1 up, not {word!r}.")
    return int(word)


def repository(flags: Words) -> list[Setting]:
    """--push_to_hub, from Trainer's switch of that name and its --hub_model_id."""
    switch = text_of(flags, "push_to_hub").lower() if "push_to_hub" in flags else None
    if switch in spellings(True):
        name = text_of(flags, "hub_model_id") or Path(text_of(flags, "output_dir")).name  # As Trainer does.
        if not name:
            raise UsageError("--push_to_hub takes a repository, as in --push_to_hub USER/NAME.")
        return [Setting("push_to_hub", [name], "hub_model_id")]
    if "hub_model_id" in flags:
        notice_no_effect("hub_model_id", "it needs --push_to_hub True")
    if switch in spellings(False):
        return [Setting("push_to_hub", ["None"], "push_to_hub")]
    return []


def objective(flags: Words, all_flags: Words) -> list[Setting]:
    """--objective, from a method and a loss, and --sft_weight from the weight of a second loss.

    LLaMA-Factory's `--stage dpo` stands for all objectives on pairs, and `--pref_loss` says which.
    """
    methods = [Setting("objective", flags[flag], flag) for flag in METHOD_FLAGS if flag in flags]
    loss_flags = [flag for flag in (*LOSS_FLAGS, "loss_weights") if flag in flags]
    if not loss_flags or has_grpo_loss(all_flags):
        return methods
    flag = loss_flags[0]
    if any(method.words != ["dpo"] for method in methods):
        notice_no_effect(flag, "the objective is named already")
        return methods

    losses = items(flags[flag]) if flag in LOSS_FLAGS else ["sigmoid"]
    weights = items(flags.get("loss_weights", ["1"] * len(losses)))
    is_first_unweighted = weights[:1] in (["1"], ["1.0"])
    adds_only_sft = losses[1:] in ([], ["sft"])
    if len(weights) != len(losses) or not is_first_unweighted or not adds_only_sft:
        raise UsageError(
            f"--{flag} is not supported like this. Give one --objective, and --sft_weight for its sft term."
        )

    name = _OBJECTIVE_OF_LOSS.get(losses[0], losses[0])
    settings = [Setting("objective", [name], flag)]
    settings += [Setting("sft_weight", [weight], flag) for weight in weights[1:]]
    if name == "sft":  # It is no objective on pairs, so a `--stage dpo` stays, to conflict with it.
        return methods + settings
    return settings


def has_grpo_loss(all_flags: Words) -> bool:
    """Whether any --loss_type is our own option. For DPO, that flag names the objective."""
    return _is_grpo(all_flags) or text_of(all_flags, "loss_type").lower() in typing.get_args(GRPOLoss)


def sft_weight(flags: Words, settings: list[Setting]) -> list[Setting]:
    """--sft_weight, from flags whose meaning depends on the objective in `settings`."""
    objectives = [setting.words for setting in settings if setting.option == "objective"]
    if "cpo_alpha" in flags and ["dpo"] in objectives:
        raise UsageError("--cpo_alpha asks for CPO, which we lack. Try --objective simpo, or dpo with --sft_weight.")
    weights = {flag: flags[flag] for flag in ("pref_ftx", "cpo_alpha") if flag in flags}
    if "pref_ftx" in weights and ["orpo"] in objectives:  # It comes on top of ORPO's own weight of 1.
        with suppress(ValueError):  # The parser will name it.
            weights["pref_ftx"] = [str(1 + float(word)) for word in weights["pref_ftx"]]
    return [Setting("sft_weight", words, flag) for flag, words in weights.items()]


def unquantized(flags: Words, settings: list[Setting]) -> list[Setting]:
    """--bits 16, for `--train_4bit False` and its like, unless another flag asks for 8."""
    declined = [flag for flag in FOUR_BIT_FLAGS if flag in flags and not boolean(flags[flag], flag)]
    if any(setting.option == "bits" and setting.words == ["8"] for setting in settings):
        return []
    return [Setting("bits", ["16"], flag) for flag in declined]
