"""A model whose answers a test dictates."""

from nibbletune.evaluate import examiner
from nibbletune.scoring.scores import Answer


def dictate(patch, answer_to):
    """`answer_to(number, case)` gives the text of each answer to a held-out prompt."""

    def ask(self, questions, requests):
        return [Answer(case, answer_to(number, case)) for number, (_, case) in enumerate(questions)]

    patch.setattr(examiner.Examiner, "_ask", ask)
