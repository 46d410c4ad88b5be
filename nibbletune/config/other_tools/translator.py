"""From other tools' flags to our options: the tables, the flags that are read together, and each tool's defaults."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nibbletune.config.flags import Flag, FlagTranslator, Setting, boolean, items
from nibbletune.config.gpus import Machine
from nibbletune.config.options import alternatives_to
from nibbletune.config.other_tools import axolotl, llama_factory, rules, trl
from nibbletune.config.other_tools.aliases import (
    ACCUMULATION,
    ALIASES,
    BATCH_FLAGS,
    LISTS,
    LOSSES,
    METHODS,
    NEAREST,
    PER_DEVICE,
    VALUES,
)
from nibbletune.config.other_tools.rules import Tool, Words, no_effect, spellings
from nibbletune.io import console
from nibbletune.io.errors import Problems, UsageError

_TRAINERS_BATCH = 8
_TOKEN_ROLE = re.compile(r"((?:pad|eos|bos|unk)_token)=.*")


class OtherTools(FlagTranslator):
    names = ALIASES
    combined = (*BATCH_FLAGS, "plan_for", "push_to_hub", "hub_model_id", "micro_batch_size")

    def command(self, argv: list[str]) -> list[str]:
        return [f"--{trl.COMMAND}={argv[0]}", *argv[1:]] if argv and argv[0] in trl.COMMANDS else argv

    def translate(self, flags: list[Flag], everything: Words, problems: Problems) -> list[Setting]:
        if tool := _tool_of(everything):
            with problems.collecting():
                flags = list(_without_idle_dropout(tool.respell(dict(flags), everything), everything).items())
        settings: list[Setting] = []
        for flag, words in flags:
            with problems.collecting():
                options = ALIASES[flag].rule(flag, words) if flag in ALIASES else _own_flag(flag, words)
                settings += [(option, _our_words(option, value), flag) for option, value in options.items()]
        for read_together in (_objective, _repository, _batch_size):
            with problems.collecting():
                settings += read_together(dict(flags))
        for read_after in (_sft_weight, _unquantized):
            with problems.collecting():
                settings += read_after(dict(flags), settings)
        return settings

    def defaults(self, everything: Words, given: dict[str, Any]) -> list[Setting]:
        if not (tool := _tool_of(everything)):
            return []
        batch = (1 if tool is axolotl.TOOL else _TRAINERS_BATCH) * _ranks(everything)
        overruled, rank = (
            given.keys() | alternatives_to(given),
            {"lora_r": [str(given["lora_r"])]} if "lora_r" in given else {},
        )
        defaults = tool.defaults(everything | rank) | {"batch_size": str(batch)}
        defaults = {option: word for option, word in defaults.items() if option not in overruled}
        if defaults:
            spelt = " ".join(f"--{option} {word}" for option, word in defaults.items())
            console.notice(f"this reads as a job for {tool.name}, whose defaults apply: {spelt}")
        return [(option, [word], option) for option, word in defaults.items()]


def _tool_of(flags: Words) -> Tool | None:
    tools = trl.TOOL, axolotl.TOOL, llama_factory.TOOL
    return next((tool for tool in tools if any(keys <= flags.keys() for keys in tool.telltales)), None)


def _without_idle_dropout(flags: Words, everything: Words) -> Words:
    methods = {word for flag in (*METHODS, trl.COMMAND) for word in everything.get(flag, ())}
    if methods - {"sft", "pt"} and rules.is_on(flags, "lora_dropout"):
        console.notice("--lora_dropout has no effect here: that tool turns dropout off for preferences, and so do we.")
        return flags | {"lora_dropout": ["0"]}
    return flags


def _own_flag(flag: str, words: list[str]) -> Words:
    """Some of ours take another kind of value in other tools."""
    text = " ".join(words)
    if flag == "push_to_hub" and text.lower() in (*spellings(True), *spellings(False)):
        return {}  # A switch, for --hub_model_id.
    if flag == "warmup_steps" and text.startswith("0."):
        return {"warmup_ratio": words}
    if flag == "special_tokens":
        return _added_tokens(flag, words)
    return {flag: words}


def _added_tokens(flag: str, words: list[str]) -> Words:
    """A token's role, such as pad_token, is no token to add."""
    if " ".join(words).startswith('{"'):
        roles = rules.nested(flag, words, dict)
        added = roles.pop("additional_special_tokens", [])
    else:
        roles = [role[1] for word in words if (role := _TOKEN_ROLE.fullmatch(word))]
        added = [word for word in words if not _TOKEN_ROLE.fullmatch(word)]
    if roles:
        console.notice(f"{', '.join(roles)} has no effect here: {rules.NO_TOKEN_ROLES}.")
    return {flag: added if isinstance(added, list) else [added]} if added or not roles else {}


def _our_words(option: str, words: list[str]) -> list[str]:
    if option == "gradient_checkpointing" and " ".join(words).startswith('{"'):
        return [rules.nested(option, words, dict).get("enabled", "True")]
    if nearest := NEAREST.get((option, " ".join(words))):
        console.notice(f"we have no {words[0]}, so --{option} is {nearest}, the nearest.")
        return [nearest]
    if option not in VALUES or (not words and option not in (*LISTS, "resume_from_checkpoint")):
        return words
    spelt = items(words) if option in LISTS else [" ".join(words)]
    ours = [own for word in spelt if (own := VALUES[option].get(word.lower(), word)) is not None]
    return ours if ours or option in LISTS else ["None"]


def _ranks(flags: Words) -> int:
    if cards := " ".join(flags.get("plan_for", [])):
        return Machine.named(cards).ranks(boolean(flags.get("split_layers", ["False"]), "split_layers"))
    return int(os.environ.get("WORLD_SIZE", "1"))


def _batch_size(flags: Words) -> list[Setting]:
    def count(flag: str, default: int) -> int:
        word = " ".join(flags.get(flag, [str(default)]))
        if not word.isdecimal() or int(word) < 1:
            raise UsageError(f"--{flag} takes a whole number from 1 up, not {word!r}.")
        return int(word)

    per_device = {flag: count(flag, 1) for flag in PER_DEVICE if flag in flags}
    if ACCUMULATION in flags and not per_device:
        if "batch_size" in flags:
            raise UsageError(
                f"--batch_size is already the whole step, so it conflicts with --{ACCUMULATION}. Keep one."
            )
        per_device = {ACCUMULATION: count("micro_batch_size", _TRAINERS_BATCH)}
    steps, ranks = count(ACCUMULATION, 1), _ranks(flags)
    for examples in per_device.values():
        console.notice(
            f"--batch_size is {examples * steps * ranks}: {examples} per device x {steps} accumulated x "
            f"{console.counted(ranks, 'rank')}. The memory plan splits a step into forward passes."
        )
    return [("batch_size", [str(examples * steps * ranks)], flag) for flag, examples in per_device.items()]


def _repository(flags: Words) -> list[Setting]:
    switch = " ".join(flags.get("push_to_hub", ["unset"])).lower()
    if switch in spellings(True):
        name = (
            " ".join(flags.get("hub_model_id", [])) or Path(" ".join(flags.get("output_dir", []))).name
        )  # As Trainer.
        if not name:
            raise UsageError("--push_to_hub takes a repository, as in --push_to_hub USER/NAME.")
        return [("push_to_hub", [name], "hub_model_id")]
    if "hub_model_id" in flags:
        no_effect("it needs --push_to_hub True").rule("hub_model_id", [])
    return [("push_to_hub", ["None"], "push_to_hub")] if switch in spellings(False) else []


def _objective(flags: Words) -> list[Setting]:
    """LLaMA-Factory's `--stage dpo` stands for all objectives on pairs, and `--pref_loss` says which."""
    methods: list[Setting] = [("objective", flags[flag], flag) for flag in METHODS if flag in flags]
    flag = next((flag for flag in LOSSES if flag in flags), "loss_weights")
    if flag not in flags:
        return methods
    if any(words != ["dpo"] for _, words, _ in methods):
        no_effect("the objective is named already").rule(flag, [])
        return methods
    losses = items(flags.get(flag, [])) if flag in LOSSES else ["sigmoid"]
    weights = items(flags.get("loss_weights", ["1"] * len(losses)))
    if len(weights) != len(losses) or losses[1:] not in ([], ["sft"]) or weights[:1] not in (["1"], ["1.0"]):
        raise UsageError(
            f"--{flag} is not supported like this. Give one --objective, and --sft_weight for its sft term."
        )
    name = {"sigmoid": "dpo", "nll": "sft", "chunked_nll": "sft"}.get(losses[0], losses[0])
    return [
        *methods * (name == "sft"),
        ("objective", [name], flag),
        *(("sft_weight", [weight], flag) for weight in weights[1:]),
    ]


def _sft_weight(flags: Words, settings: list[Setting]) -> list[Setting]:
    objectives = [words for option, words, _ in settings if option == "objective"]
    if "cpo_alpha" in flags and ["dpo"] in objectives:
        raise UsageError("--cpo_alpha asks for CPO, which we lack. Try --objective simpo, or dpo with --sft_weight.")
    weights = {flag: flags[flag] for flag in ("pref_ftx", "cpo_alpha") if flag in flags}
    if "pref_ftx" in weights and ["orpo"] in objectives:
        with suppress(ValueError):  # The parser will name it.
            weights["pref_ftx"] = [str(1 + float(word)) for word in weights["pref_ftx"]]
    return [("sft_weight", words, flag) for flag, words in weights.items()]


def _unquantized(flags: Words, settings: list[Setting]) -> list[Setting]:
    """`--train_4bit False` and its like ask for 16 bits, unless another flag asks for 8."""
    bits = [words for option, words, _ in settings if option == "bits"]
    declined = [flag for flag in ("train_4bit", "load_in_4bit", "q_lora") if not boolean(flags.get(flag, []), flag)]
    return [("bits", ["16"], flag) for flag in declined if ["8"] not in bits]
