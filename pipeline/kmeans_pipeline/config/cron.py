"""Cron expressions, with the meaning that crontab(5) gives them."""

import calendar
import re
from typing import NamedTuple

WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
#: Each field's lowest and highest value, and its names from the lowest on.
_FIELDS = ((0, 59, ()), (0, 23, ()), (1, 31, ()), (1, 12, _MONTHS), (0, 7, WEEKDAYS))
_LEAP_YEAR = 2000
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron(NamedTuple):
    fields: list[str]
    minutes: list[int]
    hours: list[int]
    days: list[int]
    months: list[int]
    weekdays: list[int]

    @classmethod
    def parse(cls, text: str) -> "Cron":
        fields = _SHORTHANDS.get(text.strip(), text).lower().split()
        if len(fields) != len(_FIELDS):
            raise ValueError("should have five fields: minute, hour, day, month and weekday")
        minutes, hours, days, months, weekdays = (
            _values(field, *limits) for field, limits in zip(fields, _FIELDS, strict=True)
        )
        return cls(fields, minutes, hours, days, months, sorted({day % 7 for day in weekdays}))

    @property
    def either_day(self) -> bool:
        """If neither the day nor the weekday starts with a star, either one is enough."""
        return not (self.fields[2].startswith("*") or self.fields[4].startswith("*"))

    @property
    def has_every_day(self) -> bool:
        return len(self.days) == 31

    @property
    def has_every_weekday(self) -> bool:
        return len(self.weekdays) == len(WEEKDAYS)

    @property
    def ever_fires(self) -> bool:
        longest_month = max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in self.months)
        return self.either_day or self.days[0] <= longest_month


def _values(field: str, low: int, high: int, names: tuple[str, ...]) -> list[int]:
    words = {name: low + i for i, name in enumerate(names)}
    words |= {text: n for n in range(low, high + 1) for text in (str(n), f"{n:02}")}
    values: set[int] = set()
    for item in field.split(","):
        found = re.fullmatch(r"(\w+)|(?:\*|(\w+)-(\w+))(?:/([1-9]\d?))?", item)
        ends = (found[1] or found[2] or low, found[1] or found[3] or high) if found else ("", "")
        first, last = (words.get(str(end), -1) for end in ends)
        if not found or not 0 <= first <= last:
            raise ValueError(f"should have a value or a range from {low} to {high} at {item!r}")
        values.update(range(first, last + 1, int(found[4] or 1)))
    return sorted(values)
