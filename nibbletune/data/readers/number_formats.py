"""A spreadsheet's number or date as its format code shows it (ECMA-376, 18.8.31), with English names and separators.

openpyxl reads the codes but does not apply them. `ssf`, which does, fails to start with a current Babel.
"""

import calendar
import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_TIME_UNIT = re.compile(r"\[?([ymdhs])\1*\]?")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_PLACEHOLDERS = ("0", "#", "?")
_EXPONENT_MARKS = ("e+", "e-")
_HALF_DAY_MARKS = ("am/pm", "a/p")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_NAME_LENGTHS = {3: 3, 5: 1}  # mmm is Jan, and mmmmm is J. Other codes show the whole name.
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
    elif any(token.lower() in _EXPONENT_MARKS for token in tokens):
        text = _scientific(number, tokens)
    else:
        text = _decimal(number, tokens)
    shows_zero = not re.search("[1-9]", text)
    return text.strip() if shows_zero else sign + text.strip()


def show_moment(value: Moment, code: str) -> str:
    tokens = _sections(_LOCAL_DATES.get(code, code))[0]
    decimals = tokens.count("0")
    seconds = round(_since_day_zero(value).total_seconds(), decimals)
    moment = _DAY_ZERO + datetime.timedelta(seconds=seconds)
    decimal_digits = iter(f"{moment.microsecond:06}".ljust(decimals, "0"))
    has_half_days = any(token.lower() in _HALF_DAY_MARKS for token in tokens)
    hour = (moment.hour % 12 or 12) if has_half_days else moment.hour

    shown = []
    for index, token in enumerate(tokens):
        unit = token.lower()
        if _ELAPSED.fullmatch(unit):
            letters = unit.strip("[]")
            elapsed = int(seconds // _SECONDS_IN[letters[0]])
            shown.append(_padded(elapsed, letters))
        elif unit in _HALF_DAY_MARKS:
            morning, afternoon = token.split("/")
            shown.append(afternoon if moment.hour >= 12 else morning)
        elif unit in ("m", "mm") and _is_minute(tokens, index):
            shown.append(_padded(moment.minute, unit))
        elif unit[0] == "h":
            shown.append(_padded(hour, unit))
        elif unit[0] == "s":
            shown.append(_padded(moment.second, unit))
        elif unit[0] in "ymd":
            shown.append(_date_part(moment, unit))
        elif token == "0":
            shown.append(next(decimal_digits))
        else:
            shown.append(_literal(token))
    return "".join(shown).strip()


def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, for negative ones and for zero, as far as the code has them."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    for_numbers = [section for section in sections[:3] if "@" not in section]
    return for_numbers or sections[:1]


def _section_for(number: Decimal, sections: list[list[str]]) -> tuple[list[str], str]:
    """The section that shows the number, and the sign to put before it. One for negative numbers writes its own."""
    sign = "-" if number < 0 else ""
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _holds(condition, number):
                return section, sign
        return ["General"], sign
    if number < 0 and len(sections) > 1:
        return sections[1], ""
    if number == 0 and len(sections) > 2:
        return sections[2], sign
    return sections[0], sign


def _holds(condition: re.Match[str], number: Decimal) -> bool:
    comparison, bound = condition.groups()
    return _COMPARISONS[comparison](number, Decimal(bound))


def _literal(token: str) -> str:
    """The text that a token shows whatever the value."""
    if token.startswith("[$"):  # A currency, and after it a language.
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # A colour, a condition or padding.
        return ""
    if token[0] == '"':
        return token.strip('"')
    return token.removeprefix("\\")


def _placeholder_indices(tokens: list[str]) -> list[int]:
    return [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]


def _decimal(number: Decimal, tokens: list[str]) -> str:
    # A comma among the digits groups them. Each one after them divides by a thousand.
    placeholders = _placeholder_indices(tokens)
    commas = [index for index, token in enumerate(tokens) if token == ","]
    is_grouped = any(placeholders[0] < index < placeholders[-1] for index in commas)
    trailing_commas = sum(index > placeholders[-1] for index in commas)
    power_of_ten = 2 * tokens.count("%") - 3 * trailing_commas

    tokens = [token for token in tokens if token != ","]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before_point, from_point = tokens[:point], tokens[point:]
    decimals = len(_placeholder_indices(from_point))

    scaled = number.scaleb(power_of_ten + decimals).to_integral_value(ROUND_HALF_UP)
    whole, fraction = divmod(int(scaled), 10**decimals)
    return _whole_part(whole, before_point, is_grouped) + _decimal_part(f"{fraction:0{decimals}}", from_point)


def _whole_part(whole: int, tokens: list[str], is_grouped: bool) -> str:
    """What stands before the point. Each placeholder takes a digit, from the right, and the first takes the rest."""
    digits = list(str(whole or "").zfill(tokens.count("0")))
    if is_grouped:
        for index in range(len(digits) - 4, -1, -3):
            digits[index] += ","
    shown = [token if token in _PLACEHOLDERS else _literal(token) for token in tokens]
    placeholders = _placeholder_indices(tokens)
    if not placeholders:
        return "".join(shown + digits)
    for index in reversed(placeholders[1:]):
        shown[index] = digits.pop() if digits else ""
    shown[placeholders[0]] = "".join(digits)
    return "".join(shown)


def _decimal_part(digits: str, tokens: list[str]) -> str:
    """The point and what follows it. Only the placeholder 0 shows a trailing zero."""
    shown_digits = iter(digits.rstrip("0").ljust(tokens.count("0"), "0"))
    return "".join(next(shown_digits, "") if token in _PLACEHOLDERS else _literal(token) for token in tokens)


def _scientific(number: Decimal, tokens: list[str]) -> str:
    mark = next(index for index, token in enumerate(tokens) if token.lower() in _EXPONENT_MARKS)
    mantissa_tokens, exponent_tokens = tokens[:mark], tokens[mark + 1 :]
    letter = tokens[mark][0]
    shows_plus = tokens[mark].endswith("+")

    mantissa_code = "".join(token for token in mantissa_tokens if token in (*_PLACEHOLDERS, "."))
    whole_code, _, decimals_code = mantissa_code.partition(".")
    step = len(whole_code) or 1  # ##0.0E+0 has exponents that are multiples of three.
    rounded = Decimal(f"{number:.{len(decimals_code) + step - 1}e}")
    exponent = rounded.adjusted() // step * step if number else 0

    mantissa = _decimal(number.scaleb(-exponent), mantissa_tokens)
    sign = "+" if shows_plus else ""
    if exponent < 0:
        sign = "-"
    return mantissa + letter + sign + _whole_part(abs(exponent), exponent_tokens, is_grouped=False)


def _fraction(number: Decimal, tokens: list[str]) -> str:
    numerator_code, _, denominator_code = "".join(map(_literal, tokens)).partition("/")
    fixed_denominator = re.match(r"[1-9]\d*", denominator_code)
    if fixed_denominator:
        denominator = int(fixed_denominator[0])
    else:
        most_digits = max(1, denominator_code.count("?"))
        denominator = Fraction(number).limit_denominator(10**most_digits - 1).denominator
    numerator = int((number * denominator).to_integral_value(ROUND_HALF_UP))

    has_whole_part = " " in numerator_code.strip()
    if not has_whole_part:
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
    """Whether this `m` is the minute, as it is after hours or before seconds. Elsewhere it is the month."""
    follows_hours = _units(tokens[:index]).endswith("h")
    precedes_seconds = _units(tokens[index + 1 :]).startswith("s")
    return follows_hours or precedes_seconds


def _units(tokens: list[str]) -> str:
    """One letter for each token that is a unit of time."""
    return "".join(unit[1] for token in tokens if (unit := _TIME_UNIT.fullmatch(token.lower())))


def _date_part(moment: datetime.datetime, unit: str) -> str:
    is_short = len(unit) <= 2
    if unit[0] == "y":
        year = str(moment.year)
        return year[-2:] if is_short else year
    is_month = unit[0] == "m"
    if is_short:
        return _padded(moment.month if is_month else moment.day, unit)
    name = calendar.month_name[moment.month] if is_month else calendar.day_name[moment.weekday()]
    return name[: _NAME_LENGTHS.get(len(unit))]


def _padded(value: int, unit: str) -> str:
    """The value with at least one digit for each letter of its unit."""
    return f"{value:0{len(unit)}}"
