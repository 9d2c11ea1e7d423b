"""Parses numbers as people write them: with a decimal comma, grouped digits, a currency or a unit."""

import re

import numpy as np

PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_INFINITE = re.compile(r"(?i)[+-]?inf(inity)?")
_GROUPED = {  # In threes, or as in India's 1,00,000
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{others}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\{mark}\d*)?")
    for mark, others in ((".", ",' \u2019"), (",", ".' \u2019"))
}
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " "}) | {
    ord(sign) + 0xFEE0: sign
    for sign in "0123456789.+-%"  # In full width
}
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(?:(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d(?:\.\d+)?)")
_CURRENCY = re.compile(
    r"[A-Z]{0,2}[$\xa2-\xa5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20cf\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6]"
    r"|USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|RUB|TRY|KRW|SGD|HKD"
    r"|(?:Rs|Rp|kr|Fr)\.?|zł|Kč|円|元"
)
_DIGITS = r"[-+(\u2212]?[.,]?\d(?:[\d.,'\u2019\s]*\d)?"
_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9}
_BEFORE = re.compile(rf"([-+(\u2212]?)\s?({_CURRENCY.pattern})\s?({_DIGITS}\)?)")
_AFTER = re.compile(rf"({_DIGITS}\)?)\s?({_CURRENCY.pattern}|(?:[^\W\d_]|°)[^\s\d()]{{0,9}}[23]?)(\)?)")


def split_unit(text: str) -> tuple[str, str]:
    """Return the number's own text, and its currency or unit. `12 kg` gives `12` and `kg`."""
    if PLAIN_NUMBER.fullmatch(text):
        return text, ""
    if (power := _POWERS.get(text[-1:])) and (match := _BEFORE.fullmatch(text[:-1])):  # $12.5M
        return f"{match[1]}{match[3]}e{power}", match[2]
    if match := _BEFORE.fullmatch(text) or _AFTER.fullmatch(text):
        unit = match[2]
        return match[1] + match[3], unit.removesuffix("s") if len(unit) > 3 else unit  # 1 year, 2 years
    return text, ""


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def parse_number(text: str, decimal: str) -> float:
    """Return the number that a text without a unit spells, or NaN. A duration is counted in seconds."""
    if (decimal == "." and PLAIN_NUMBER.fullmatch(text)) or _INFINITE.fullmatch(text):
        return float(text)
    if text[:1].isalpha():
        return np.nan
    if match := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    text = text.translate(_SIGNS).strip()
    if is_percent := text.endswith("%"):
        text = text[:-1].strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    elif decimal == "," and "." in text:
        return np.nan
    if not PLAIN_NUMBER.fullmatch(text := text.replace(decimal, ".")):
        return np.nan
    if not is_percent:
        return float(text)
    return float(text) / 100 if "e" in text.lower() else float(f"{text}e-2")
