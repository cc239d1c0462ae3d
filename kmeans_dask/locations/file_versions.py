"""What a store says of a file, by which a change shows without reading it."""

import time
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "Last-Modified", "updated", "last_modified")
#: A store's clock is taken to be within so many seconds of ours.
_CLOCK_SKEW = 600


class FileVersion(NamedTuple):
    size: int | None = None
    tag: str = ""  #: Its ETag.
    time: str = ""  #: When it was last written.
    #: Whether its time is in whole seconds, and so recent that a new write might get the same.
    is_fresh: bool = False

    @classmethod
    def of(cls, details: Any) -> "FileVersion":
        """From fsspec's details of a file. An ETag may be made of the time, as nginx's is."""
        tag = next(filter(None, map(details.get, _TAGS)), "")
        written = next(filter(None, map(details.get, _TIMES)), "")
        seconds = _seconds(details.get("Last-Modified") or details.get("mtime"))
        is_fresh = seconds.is_integer() and abs(time.time() - seconds) < _CLOCK_SKEW
        return cls(details.get("size"), str(tag).strip('"'), str(written), is_fresh)

    @property
    def mark(self) -> str:
        """Empty if only the content can tell."""
        return self.tag or self.time


def _seconds(written: Any) -> float:
    if isinstance(written, str):
        try:
            written = parsedate_to_datetime(written)
        except ValueError:
            return 0.0
    return written.timestamp() if isinstance(written, datetime) else float(written or 0)
