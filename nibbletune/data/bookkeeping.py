"""The texts that are about a row, and no part of what a model should read or write."""

import itertools
import re
import unicodedata
from functools import lru_cache

# Even beside a lone text, none of these is what a model should answer with.
IDENTIFIERS = re.compile(
    r"(.*_)?(id|idx|index|url|source|title|date|timestamp|meta|metadata|lang|language)|unnamed_0|_*index_level_\d+_*"
)
_RECORDS = re.compile(
    r"(.*_)?(ids?|idx|index|uu?id|guid|hash|md5|sha\d*|ur[li]s?|links?|date|time|timestamp|created|updated"
    r"|meta|metadata|scores?|rating|licen[cs]e|version|filename|path)"
    r"|.*_at|meta_info|unnamed_0|_*index_level_\d+_*|finish_reason|stop_reason|usage|tool_choice"
)
# How an API's messages and a tool's schema are put together. A column of such a name is another thing.
_STRUCTURE = re.compile(
    r"role|from|(thought_)?signature|cache_control|cache_point|preference_label|required|format|pattern|title"
    r"|_schema|_ref"
)
# A few words under these names file a row. More are likely to be its matter, as with a `source` to translate.
_TAGS = re.compile(
    r"(.*_)?(sources?|src|origin|dataset|subset|split|categor(y|ies)|subcategory|class|labels?|intent|sentiment|tags?"
    r"|flags|subject|topic|title|domain|task|q?type|kind|level|difficulty|status|name|file|author|annotator|model"
    r"|generator|reviewer|remarks?|country)"
    r"|(?!target|tgt|to_|output)(.*_)?(lang|language|locale)"
)
_MOST_WORDS_IN_A_TAG = 8
_MOST_WORDS_IN_A_TASK = 3
_UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"  # Thai, Lao, Chinese and Japanese, whose words have about two characters.
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_DATE_WORDS = re.compile(
    r"(?i)\b(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?|[ap]m|utc|gmt)\b|(?<=\d)(st|nd|rd|th)\b"
)
_FIGURE = re.compile(
    r"""(?ix)
    true | false | yes | no | none | null | nan | n/?a | -?inf
    | \#(n/a | div/0! | value! | ref! | num! | name\?)  # A spreadsheet's errors.
    | \(? [-+−]? [$€£¥]? [-+]? ([\d\s.,:/-] | (?<=\d)[etz+][-+]?)*+ [%$€£¥]? \)?  # 1e-5, $1,200, 2024-05-01T10:00Z
    """
)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The name in snake case: createdAt and "Created at" are both created_at."""
    words_apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"\W+", "_", words_apart).lower()


@lru_cache(maxsize=1024)
def is_record(name: str) -> bool:
    """Whether all that stands under this name is bookkeeping."""
    return bool(_RECORDS.fullmatch(plain_name(name)))


@lru_cache(maxsize=1024)
def is_structure(key: str) -> bool:
    """Whether a field inside a column only says how a message or a tool is put together."""
    return bool(_STRUCTURE.fullmatch(plain_name(key)))


def is_tag(name: str, text: str) -> bool:
    """Whether the text is a few words that only file the row, such as its category."""
    if not _TAGS.fullmatch(plain_name(name)):
        return False
    most = _MOST_WORDS_IN_A_TASK if plain_name(name) == "task" else _MOST_WORDS_IN_A_TAG
    has_more_words = any(itertools.islice(_WORD.finditer(text), most, None))
    is_question = text.rstrip().endswith(("?", "？"))
    return not has_more_words and not is_question


def is_figure(text: str) -> bool:
    """Whether it is a number, a date, a truth value, or the lack of one, as a table's cell spells it."""
    plain = unicodedata.normalize("NFKC", text)
    if re.search(r"\d", plain):
        plain = _DATE_WORDS.sub("", plain)
    return bool(_FIGURE.fullmatch(plain.strip()))
