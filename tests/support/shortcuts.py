"""What a run does in passing takes most of a tiny model's time, so only the tests that are about it pay for it.

A test asks for the real thing with the marker of the same name. One whose model cannot use every part of the fast path
must ask for the self-check. Processes that a launcher or a shell starts take no shortcuts.
"""

from nibbletune.engine import selfcheck
from nibbletune.evaluate import general_prompts, samples
from nibbletune.report import charts


def trust_the_fast_path(patch):
    def enable_everything(policy, plan, tokenizer, on_any_rank, recover, for_plan=()):
        policy.fast_path.use([*policy.fast_path.candidates(), *for_plan])

    patch.setattr(selfcheck, "enable_what_passes", enable_everything)


def shorten_the_report(patch):
    patch.setattr(charts, "of_a_run", lambda history, panels: "")
    patch.setattr(charts, "overlaid", lambda histories, judged_by: "")
    patch.setattr(samples, "ANSWER_TOKENS", 2)
    patch.setattr(general_prompts, "ANSWER_TOKENS", 2)


def forget_verdicts(patch):
    """No shortcut, but tests plant faults, which a verdict of an earlier test would hide."""
    patch.setattr(selfcheck, "KeptVerdict", lambda *question: None)


BY_MARKER = {"selfcheck": trust_the_fast_path, "kept_verdicts": forget_verdicts, "report": shorten_the_report}
taken = []  # By the test that is running. The ranks that it forks take them too.


def take(shortcuts, patch):
    taken[:] = shortcuts
    for shortcut in shortcuts:
        shortcut(patch)
