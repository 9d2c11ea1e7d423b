"""Parses dates and periods as people and their programs write them."""

import re
import warnings
from collections.abc import Sequence

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from unified_trainer_lightning.experiments import Floats

_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1 ?\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4}|\d{4}-\d\d$")
_MONTH_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_PERIOD = re.compile(
    rf"(?i)({_MONTH_NAME})[- ](\d{{4}})|(\d{{4}})[- ]?Q([1-4])|(\d\d)({_MONTH_NAME})(\d{{4}})"
)
"""Periods such as Jan 2000, 2000Q1 and SAS's 01JAN2000."""
_NANOSECONDS = re.compile(r"(?<=:\d\d\.\d{6})\d+")
_SHORT_YEAR = re.compile(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b")
_HALF_DAY = re.compile(r"(?i)\b\d\d?(:\d\d(?::\d\d)? ?)[AP]M")
_DOUBTFUL_YEARS = range(30, 69)
"""Years that Excel puts in the 1900s, and most other programs in the 2000s."""


def looks_like_a_date(label: str) -> bool:
    return bool(_DATE.match(label) or _PERIOD.fullmatch(label))


def has_doubtful_year(label: str) -> bool:
    match = _SHORT_YEAR.match(label)
    return match is not None and int(match[3]) in _DOUBTFUL_YEARS


def parse_dates(labels: Sequence[str], *, day_first: bool) -> Floats:
    """Return each label's days since 1970, or NaN. A year that comes first is followed by its month."""
    texts = pd.Series([_normalise_date(label) if looks_like_a_date(label) else None for label in labels])
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    for _ in range(8):  # A column has few formats.
        left = texts[dates.isna() & texts.notna()]
        if left.empty:
            break
        sample = _HALF_DAY.sub(r"11\1AM", left.iloc[0])  # pandas finds the format only in the morning.
        with warnings.catch_warnings(action="ignore"):
            form = guess_datetime_format(sample, day_first and not sample[:4].isdigit())
        if form and not re.match("%m.%d" if day_first else "%d.%m", form):
            dates = dates.fillna(pd.to_datetime(left, format=form, errors="coerce", utc=True))
        texts[left.index[0]] = None
    return ((dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def _normalise_date(label: str) -> str:
    """Return a form that pandas reads. With nanoseconds it has no room for a far date such as 9999-12-31."""
    if match := _PERIOD.fullmatch(label):
        if match[4]:
            return f"{match[3]}-{3 * int(match[4]) - 2:02}-01"
        day, month, year = ("01", match[1], match[2]) if match[1] else match.groups()[4:]
        return f"{day} {month.title()} {year}"
    if match := _SHORT_YEAR.match(label):
        century = 20 if int(match[3]) < _DOUBTFUL_YEARS.stop else 19
        label = f"{match[1]}{century}{label[match.start(3) :]}"
    return _NANOSECONDS.sub("", label)
