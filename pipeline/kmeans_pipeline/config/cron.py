"""Parses cron expressions, with the meaning that crontab(5) gives them."""

import calendar
import re

WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
#: For each of the five fields: its lowest value, its highest value, and the names of its values.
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


class Cron:
    """A cron expression: the text of its five fields, and the sorted values that each matches."""

    def __init__(self, text: str) -> None:
        """Parse an expression such as `0 2 * * *` or `@daily`. Raise ValueError if it is wrong."""
        self.fields = fields = _SHORTHANDS.get(text.strip(), text).lower().split()
        if len(fields) != len(_FIELDS):
            raise ValueError("should have five fields: minute, hour, day, month and weekday")
        self.minutes, self.hours, self.days, self.months, days = map(_parse_field, fields, _FIELDS)
        self.weekdays = sorted({day % 7 for day in days})  #: From 0 for Sunday to 6 for Saturday.
        #: Whether a date needs to match only one of the day field and the weekday field. Cron uses
        #: that rule if neither field starts with `*`. Otherwise a date must match both.
        self.either_day = not (fields[2].startswith("*") or fields[4].startswith("*"))
        longest_month = max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in self.months)
        #: Whether any date matches the expression. For example, 30 February never comes.
        self.ever_fires = self.either_day or self.days[0] <= longest_month


def _parse_field(field: str, limits: tuple[int, int, tuple[str, ...]]) -> list[int]:
    """Return the sorted values that one cron field, such as `1,10-20/5` or `mon-fri`, matches.

    `limits` is the field's entry in `_FIELDS`. Raise ValueError if the field is not valid.
    """
    low, high, names = limits
    words = {name: low + i for i, name in enumerate(names)}
    words |= {text: n for n in range(low, high + 1) for text in (str(n), f"{n:02}")}
    values: set[int] = set()
    for item in field.split(","):
        # The groups are: a single value, a range's first value, its last value, and its step.
        found = re.fullmatch(r"(\w+)|(?:\*|(\w+)-(\w+))(?:/([1-9]\d?))?", item)
        ends = (found[1] or found[2] or low, found[1] or found[3] or high) if found else ("", "")
        first, last = (words.get(str(end), -1) for end in ends)
        if not found or not 0 <= first <= last:
            raise ValueError(f"should have a value or a range from {low} to {high} at {item!r}")
        values.update(range(first, last + 1, int(found[4] or 1)))
    return sorted(values)
