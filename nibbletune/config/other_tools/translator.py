"""From other tools' flags to our options: the tables, the flags that are read together, and each tool's defaults."""

import re
from typing import Any

from nibbletune.config.flags import Flag, FlagTranslator, Setting, items
from nibbletune.config.options import alternatives_to
from nibbletune.config.other_tools import axolotl, combined_flags, llama_factory, rules, trl
from nibbletune.config.other_tools.aliases import ALIASES, BATCH_FLAGS, LISTS, METHOD_FLAGS, NEAREST, VALUES
from nibbletune.config.other_tools.rules import Tool, Words
from nibbletune.io import console
from nibbletune.io.errors import Problems

_TOOLS = (trl.TOOL, axolotl.TOOL, llama_factory.TOOL)
_TOKEN_ROLE = re.compile(r"(pad|eos|bos|unk)_token=.*")


class OtherTools(FlagTranslator):
    """Translates the flags of Axolotl, LLaMA-Factory, TRL and Trainer scripts."""

    names = ALIASES
    combined = (*BATCH_FLAGS, "plan_for", "push_to_hub", "hub_model_id", "micro_batch_size")

    def command(self, argv: list[str]) -> list[str]:
        if argv and argv[0] in trl.COMMANDS:
            return [f"--{trl.COMMAND}={argv[0]}", *argv[1:]]
        return argv

    def unnested(self, flags: list[Flag]) -> list[Flag]:
        return axolotl.with_trl_keys_as_flags(flags)

    def translate(self, flags: list[Flag], all_flags: Words, problems: Problems) -> list[Setting]:
        tool = _tool_of(all_flags)
        if tool:
            with problems.collecting():
                respelt = tool.respell(dict(flags), all_flags)
                flags = list(_without_idle_dropout(respelt, all_flags).items())

        settings: list[Setting] = []
        for flag, words in flags:
            if flag == "loss_type" and not combined_flags.has_grpo_loss(all_flags):
                continue  # It is read together with the other flags that name an objective.
            with problems.collecting():
                rule = ALIASES[flag].rule if flag in ALIASES else _shared_flag
                options = rule(flag, words)
                settings += [Setting(option, _our_words(option, value), flag) for option, value in options.items()]
        for read_together in (combined_flags.objective, combined_flags.batch_size):
            with problems.collecting():
                settings += read_together(dict(flags), all_flags)
        with problems.collecting():
            settings += combined_flags.repository(dict(flags))
        for read_after in (combined_flags.sft_weight, combined_flags.unquantized):
            with problems.collecting():
                settings += read_after(dict(flags), settings)
        return settings

    def defaults(self, all_flags: Words, given: dict[str, Any]) -> list[Setting]:
        tool = _tool_of(all_flags)
        if not tool:
            return []
        per_device = 1 if tool is axolotl.TOOL else combined_flags.TRAINER_BATCH_SIZE
        examples = per_device * combined_flags.rank_count(all_flags)
        batch_size = max(1, examples // combined_flags.examples_per_prompt(all_flags))
        if "lora_r" in given:  # A default may follow the rank, under whichever name that was given.
            all_flags = all_flags | {"lora_r": [str(given["lora_r"])]}
        defaults = tool.defaults(all_flags) | {"batch_size": str(batch_size)}

        overruled = given.keys() | alternatives_to(given)
        defaults = {option: word for option, word in defaults.items() if option not in overruled}
        if defaults:
            spelt = " ".join(f"--{option} {word}" for option, word in defaults.items())
            console.notice(f"this reads as a job for {tool.name}, whose defaults apply: {spelt}")
        return [Setting(option, [word], option) for option, word in defaults.items()]


def _tool_of(flags: Words) -> Tool | None:
    """The tool that the job was written for, if its flags tell."""
    for tool in _TOOLS:
        if any(keys <= flags.keys() for keys in tool.telltales):
            return tool
    return None


def _without_idle_dropout(flags: Words, all_flags: Words) -> Words:
    methods = {word for flag in (*METHOD_FLAGS, trl.COMMAND) for word in all_flags.get(flag, ())}
    is_on_preferences = methods - {"sft", "pt", "grpo"}
    if is_on_preferences and rules.is_on(flags, "lora_dropout"):
        rules.notice_no_effect("lora_dropout", "that tool turns dropout off for preferences, and so do we")
        return flags | {"lora_dropout": ["0"]}
    return flags


def _shared_flag(flag: str, words: list[str]) -> Words:
    """The rule for a flag of ours. Some take another kind of value in other tools."""
    if flag == "push_to_hub" and rules.is_switch(words):
        return {}  # It is read together with --hub_model_id.
    if flag == "warmup_steps" and " ".join(words).startswith("0."):
        return {"warmup_ratio": words}
    if flag == "special_tokens":
        return _added_tokens(flag, words)
    return {flag: words}


def _added_tokens(flag: str, words: list[str]) -> Words:
    """The tokens to add. One that is given for a role, such as pad_token, is not among them."""
    if rules.is_mapping(words):
        tokens_by_role = rules.mapping(flag, words)
        added = tokens_by_role.pop("additional_special_tokens", [])
        roles = list(tokens_by_role)
    else:
        added = [word for word in words if not _TOKEN_ROLE.fullmatch(word)]
        roles = [word.partition("=")[0] for word in words if _TOKEN_ROLE.fullmatch(word)]
    if roles:
        console.notice(f"{', '.join(roles)} has no effect here: {rules.NO_TOKEN_ROLES}.")
        if not added:
            return {}
    return {flag: added if isinstance(added, list) else [added]}


def _our_words(option: str, words: list[str]) -> list[str]:
    """An option's words, with our values in place of other tools'."""
    text = " ".join(words)
    if option == "gradient_checkpointing" and rules.is_mapping(words):
        return [rules.mapping(option, words).get("enabled", "True")]
    nearest = NEAREST.get((option, text))
    if nearest:
        console.notice(f"we have no {text}, so --{option} is {nearest}, the nearest.")
        return [nearest]
    if option not in VALUES:
        return words

    our_values = VALUES[option]
    if option in LISTS:
        translated = [our_values.get(item.lower(), item) for item in items(words)]
        return [item for item in translated if item is not None]
    if not words and option != "resume_from_checkpoint":  # Only that one is a switch there and not here.
        return words
    ours = our_values.get(text.lower(), text)
    return ["None" if ours is None else ours]
