"""The texts that are about a row, and no part of what a model should read or write."""

import re
from functools import lru_cache

# Even beside a lone text, none of these is what a model should answer with.
IDENTIFIERS = re.compile(
    r"(.*_)?(id|idx|index|url|source|title|date|timestamp|meta|metadata|lang|language)|unnamed_0|_*index_level_\d+_*"
)
_RECORDS = re.compile(
    r"(.*_)?(ids?|idx|index|uu?id|guid|hash|md5|sha\d*|ur[li]s?|links?|title|date|time|timestamp|created|updated"
    r"|meta|metadata|lang|language|locale|scores?|rating|licen[cs]e|version|filename|path)"
    r"|.*_at|unnamed_0|_*index_level_\d+_*"
    # How an API's messages and a tool's schema are put together.
    r"|role|from|(thought_)?signature|cache_control|cache_point|preference_label|finish_reason|stop_reason|usage"
    r"|required|format|pattern|_schema|_ref|tool_choice"
)
# A few words under these names file a row. More are likely to be its matter, as with a `source` to translate.
_TAGS = re.compile(
    r"(.*_)?(sources?|origin|dataset|subset|split|categor(y|ies)|subcategory|class|labels?|intent|sentiment|tags?"
    r"|subject|topic|domain|task|type|kind|level|difficulty|status|name|file|author|annotator|model|generator"
    r"|reviewer|remarks?)"
)
_MOST_WORDS_IN_A_TAG = 8
_NO_WORDS = re.compile(
    r"(?i)\s*(true|false|yes|no|none|null|nan|n/?a|-?inf|#(n/a|div/0!|value!|ref!|num!|name\?))\s*"
    r"|(?:[\W\d_]|(?<=\d)[etz](?![^\W\d]))*+"
)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """createdAt and "Created at" are both created_at."""
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()


@lru_cache(maxsize=1024)
def is_record(name: str) -> bool:
    """Whether all that stands under this name is bookkeeping."""
    return bool(_RECORDS.fullmatch(plain_name(name)))


def is_tag(name: str, text: str) -> bool:
    is_short = len(text.split(maxsplit=_MOST_WORDS_IN_A_TAG)) <= _MOST_WORDS_IN_A_TAG
    return is_short and bool(_TAGS.fullmatch(plain_name(name)))


def is_figure(text: str) -> bool:
    """A number, a date, a truth value, or the lack of one, as a table's cell spells it."""
    return bool(_NO_WORDS.fullmatch(text))
