"""The built-in metrics, and the statistics of a count."""

import pytest

from nibbletune.data.origin import Origin
from nibbletune.scoring import builtin
from nibbletune.scoring.scores import Answer, Case
from nibbletune.scoring.tally import Tally, sign_test


def mark(metric, text, reference):
    scores = builtin.ON_TEXT[metric]([Answer(Case(Origin(0, "", ""), reference), text)])
    return scores[0].value if scores else None


@pytest.mark.parametrize(
    ("metric", "text", "reference", "expected"),
    [
        ("exact_match", " cat\n", "cat", 1),
        ("exact_match", "Cat", "cat", 0),
        ("exact_match", "<think>\nA dog?\n</think>\n\ncat", "<think>\nIt purrs.\n</think>\n\ncat", 1),
        ("exact_match", "<think>\ncat", "cat", 0),
        ("exact_match", "cat", None, None),
        ("final_number", "3 + 4 is 7.", "So 2 + 5 = 7\n#### 7", 1),
        ("final_number", "7, I think, or 8", "7", 0),
        ("final_number", "It costs $1,250.50.", "1250.5", 1),
        ("final_number", "They are 1,2,3", "3", 1),
        ("final_number", "It is -5", "5", 0),
        ("final_number", "It is -$5", "\N{MINUS SIGN}5", 1),
        ("final_number", "pages 10-12", "12", 1),
        ("final_number", ".5", "0.50", 1),
        ("final_number", "12345678901234567891", "12345678901234567890", 0),
        ("final_number", "1/2", "3/2", 0),
        ("final_number", r"\boxed{-\frac{1}{2}}", "-0.5", 1),
        ("final_number", r"\boxed{1{,}000}", "1000", 1),
        ("final_number", "at 10:30", "9:30", 0),
        ("final_number", "No idea.", "7", 0),
        ("final_number", "7", "seven", None),
        ("valid_json", '{"a": [1, null]}', None, 1),
        ("valid_json", '{"a": 1} Done.', None, 0),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", "[" * 100_000, None, 0),
        ("equal_json", '{"b":2.0,\n"a":"\\u00e9"}', '{"a": "é", "b": 2}', 1),
        ("equal_json", '{"a": true}', '{"a": 1}', 0),
        ("equal_json", "[2, 1]", "[1, 2]", 0),
        ("equal_json", "{", "{}", 0),
        ("equal_json", "{}", "no JSON", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_answer_gets_its_mark(metric, text, reference, expected):
    assert mark(metric, text, reference) == expected


@pytest.mark.parametrize(
    ("references", "is_short", "expected"),
    [
        (["cat", "12"], True, ["exact_match"]),
        (['{"a": 1}', "[]"], False, ["equal_json", "exact_match"]),
        (["A long way to\n#### 18", "and so it is 4."], False, ["final_number"]),
        (["Some prose.", "It ends in 4"], False, []),
    ],
)
def test_the_default_metric_suits_the_references(references, is_short, expected):
    assert [metric.name for metric in builtin.suited_to(references, is_short)] == expected


@pytest.mark.parametrize(
    ("right", "total", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))]
)
def test_intervals_are_those_that_newcombe_published(right, total, interval):
    """Statistics in Medicine 17 (1998), table I, method 3."""
    assert Tally(right, total).interval() == pytest.approx(interval, abs=1e-4)


def test_the_sign_test_is_two_sided():
    assert sign_test(9, 1) == sign_test(1, 9) == 22 / 1024
    assert sign_test(0, 0) == sign_test(5, 5) == 1
