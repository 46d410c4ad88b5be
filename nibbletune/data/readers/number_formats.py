"""A spreadsheet's number or date as its format code shows it (ECMA-376, 18.8.31), with English names and separators.

openpyxl reads the codes but does not apply them. `ssf`, which does, no longer starts with today's Babel.
"""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_PLACEHOLDERS = ("0", "#", "?")
_DAY_ZERO = datetime.datetime(1899, 12, 30)
# Excel shows these two in the order of each reader's own country, so they get the order that is never misread.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def show_number(value: float, code: str) -> str:
    number = Decimal(f"{value:.15g}") if isinstance(value, float) else Decimal(value)  # Excel keeps 15 digits.
    tokens, sign = _section_for(number, _sections(code))
    number = abs(number)
    if not any(token in _PLACEHOLDERS for token in tokens):
        text = "".join(f"{number:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    elif "/" in tokens and "?" in tokens:
        text = _fraction(number, tokens)
    elif any(token.lower() in ("e+", "e-") for token in tokens):
        text = _scientific(number, tokens)
    else:
        text = _decimal(number, tokens)
    return (sign if re.search("[1-9]", text) else "") + text.strip()


def show_moment(value: Moment, code: str) -> str:
    tokens = _sections(_LOCAL_DATES.get(code, code))[0]
    decimals = tokens.count("0")
    seconds = round(_since_day_zero(value).total_seconds(), decimals)
    moment = _DAY_ZERO + datetime.timedelta(seconds=seconds)
    fraction = iter(f"{moment.microsecond:06}".ljust(decimals, "0"))
    has_half_days = any(token.lower() in ("am/pm", "a/p") for token in tokens)
    shown = []
    for index, token in enumerate(tokens):
        unit = token.lower()
        if elapsed := _ELAPSED.fullmatch(unit):
            shown.append(f"{int(seconds // _SECONDS_IN[unit[1]]):0{len(elapsed[1])}}")
        elif unit in ("am/pm", "a/p"):
            shown.append(token.split("/")[moment.hour >= 12])
        elif unit in ("m", "mm") and _is_minute(tokens, index):
            shown.append(f"{moment.minute:0{len(unit)}}")
        elif unit[0] == "h":
            shown.append(f"{(moment.hour % 12 or 12) if has_half_days else moment.hour:0{len(unit)}}")
        elif unit[0] == "s":
            shown.append(f"{moment.second:0{len(unit)}}")
        elif unit[0] in "ymd":
            shown.append(_date_part(moment, unit))
        else:
            shown.append(next(fraction) if token == "0" else _literal(token))
    return "".join(shown).strip()


def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, for negative ones and for zero, as far as the code has them."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [section for section in sections[:3] if "@" not in section] or sections[:1]


def _section_for(number: Decimal, sections: list[list[str]]) -> tuple[list[str], str]:
    """Also the sign to put before it. A section for negative numbers writes its own."""
    sign = "-" if number < 0 else ""
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _holds(number, condition[1], Decimal(condition[2])):
                return section, sign
        return ["General"], sign
    if number < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if number == 0 and len(sections) > 2 else 0], sign


def _holds(number: Decimal, comparison: str, bound: Decimal) -> bool:
    relation = "<" if number < bound else ">" if number > bound else "="
    return relation in comparison


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency, and after it a language.
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # A colour, a condition or padding.
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _decimal(number: Decimal, tokens: list[str]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]
    commas = [index for index, token in enumerate(tokens) if token == ","]
    is_grouped = any(places[0] < index < places[-1] for index in commas)
    thousands = sum(index > places[-1] for index in commas)
    tokens = [token for token in tokens if token != ","]
    point = tokens.index(".") if "." in tokens else len(tokens)
    decimals = sum(token in _PLACEHOLDERS for token in tokens[point:])

    scaled = number.scaleb(2 * tokens.count("%") - 3 * thousands + decimals).to_integral_value(ROUND_HALF_UP)
    whole, rest = divmod(int(scaled), 10**decimals)
    digits = iter(f"{rest:0{decimals}}".rstrip("0").ljust(tokens[point:].count("0"), "0"))
    after = "".join(next(digits, "") if token in _PLACEHOLDERS else _literal(token) for token in tokens[point:])
    return _whole_part(whole, tokens[:point], is_grouped) + after


def _whole_part(whole: int, tokens: list[str], is_grouped: bool) -> str:
    """Each placeholder takes a digit, from the right, and the first takes all that are left."""
    digits = list(str(whole or "").zfill(tokens.count("0")))
    if is_grouped:
        for index in range(len(digits) - 4, -1, -3):
            digits[index] += ","
    shown = [token if token in _PLACEHOLDERS else _literal(token) for token in tokens]
    places = [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]
    if not places:
        return "".join(shown + digits)
    for index in reversed(places[1:]):
        shown[index] = digits.pop() if digits else ""
    shown[places[0]] = "".join(digits)
    return "".join(shown)


def _scientific(number: Decimal, tokens: list[str]) -> str:
    mark = next(index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-"))
    whole, _, decimals = "".join(token for token in tokens[:mark] if token in (*_PLACEHOLDERS, ".")).partition(".")
    step = len(whole) or 1  # ##0.0E+0 has exponents that are multiples of three.
    exponent = Decimal(f"{number:.{len(decimals) + step - 1}e}").adjusted() // step * step if number else 0
    sign = "-" if exponent < 0 else tokens[mark][1].strip("-")
    mantissa = _decimal(number.scaleb(-exponent), tokens[:mark])
    return mantissa + tokens[mark][0] + sign + _whole_part(abs(exponent), tokens[mark + 1 :], is_grouped=False)


def _fraction(number: Decimal, tokens: list[str]) -> str:
    above, _, below = "".join(map(_literal, tokens)).partition("/")
    if fixed := re.match(r"[1-9]\d*", below):
        denominator = int(fixed[0])
    else:
        denominator = Fraction(number).limit_denominator(10 ** max(1, below.count("?")) - 1).denominator
    numerator = int((number * denominator).to_integral_value(ROUND_HALF_UP))
    if " " not in above.strip():
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    return f"{whole or ''} {numerator}/{denominator}" if numerator else str(whole)


def _since_day_zero(value: Moment) -> datetime.timedelta:
    if isinstance(value, datetime.timedelta):
        return value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_DAY_ZERO, value)
    if not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return value - _DAY_ZERO


def _is_minute(tokens: list[str], index: int) -> bool:
    """`m` is the month, but after hours or before seconds."""

    def units(some: list[str]) -> list[str]:
        return [found[1] for token in some if (found := re.fullmatch(r"\[?([ymdhs])\1*\]?", token.lower()))]

    return units(tokens[:index])[-1:] == ["h"] or units(tokens[index + 1 :])[:1] == ["s"]


def _date_part(moment: datetime.datetime, unit: str) -> str:
    if unit[0] == "y":
        return str(moment.year)[-2 if len(unit) <= 2 else 0 :]
    if len(unit) <= 2:
        return f"{moment.month if unit[0] == 'm' else moment.day:0{len(unit)}}"
    name = calendar.month_name[moment.month] if unit[0] == "m" else calendar.day_name[moment.weekday()]
    return name[: {3: 3, 5: 1}.get(len(unit))]
