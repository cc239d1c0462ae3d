"""How a text table is written."""

import re
import unicodedata
from dataclasses import dataclass
from typing import get_args

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", r"\N")
#: What else often stands for a missing value. It counts as one only if `null_values` lists it.
LIKELY_NULL = re.compile(
    r"(?i)[-?*._/–—]+|[$(<]?(null|nil|none|nan|n[./]?[ad]\.?|missing|unknown)[$)>]?|#[A-Z/0]+[!?]"
)
ENCODING_REMEDY = (
    f"Save it as UTF-8, or set `encoding` to one of {', '.join(get_args(defaults.Encoding))}. "
    "A spreadsheet in Western Europe or the Americas usually writes windows-1252."
)


@dataclass(frozen=True)
class Dialect:
    """None means: tell from the file."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    header: bool | None = None
    units_rows: int = 0
    null_values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.encoding.lower() not in (choices := get_args(defaults.Encoding)):
            raise SettingError(f"encoding must be one of {choices}, not {self.encoding!r}.")
        if self.thousands == (self.decimal or "."):
            raise SettingError(f"thousands and decimal are both {self.thousands!r}. Change one.")
        if self.separator not in (None, defaults.WHITESPACE) and len(self.separator or "") != 1:
            raise SettingError(
                f"separator must be one character or {defaults.WHITESPACE}, not {self.separator!r}."
            )


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())
