"""What a store says of a file, by which a change shows without reading it."""

import os
import time
from collections.abc import Iterable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "Last-Modified", "updated", "last_modified")
#: A store's clock is taken to be within so many seconds of ours.
_CLOCK_SKEW = 600
#: A little over the tick of a clock that counts whole seconds.
_TICK_SECONDS = 1.05


class FileVersion(NamedTuple):
    size: int | None = None
    tag: str = ""  #: Its ETag.
    time: str = ""  #: When it was last written.
    #: Whether its time is in whole seconds, and so recent that a new write might get the same.
    is_fresh: bool = False
    seconds: float = 0  #: That time as a timestamp, or 0 if it is not known.

    @classmethod
    def of(cls, details: Any) -> "FileVersion":
        """From fsspec's details of a file. An ETag may be made of the time, as nginx's is."""
        tag = next(filter(None, map(details.get, _TAGS)), "")
        written = next(filter(None, map(details.get, _TIMES)), "")
        seconds = _seconds(written)
        is_coarse = seconds.is_integer() and ("Last-Modified" in details or "mtime" in details)
        is_fresh = is_coarse and abs(time.time() - seconds) < _CLOCK_SKEW
        return cls(details.get("size"), str(tag).strip('"'), str(written), is_fresh, seconds)

    @classmethod
    def of_status(cls, status: os.stat_result) -> "FileVersion":
        return cls.of({"size": status.st_size, "mtime": status.st_mtime})

    @classmethod
    def of_path(cls, path: str) -> "FileVersion | None":
        """The version of a local file, or None if there is no such file."""
        try:
            return cls.of_status(os.stat(path))  # noqa: PTH116  A Path costs more than the call.
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def mark(self) -> str:
        """Empty if only the content can tell."""
        return self.tag or self.time


def wait_for_new_times(versions: Iterable[FileVersion]) -> None:
    """Wait until a further write to these files would get another modification time.

    Where times are whole seconds, two writes in one second get the same. What is read after the
    wait is the last write with the listed time, or has a later time.
    """
    if any(version.is_fresh for version in versions):
        time.sleep(_TICK_SECONDS)


def _seconds(written: Any) -> float:
    if isinstance(written, str):
        try:
            written = parsedate_to_datetime(written)
        except ValueError:
            return 0.0
    return written.timestamp() if isinstance(written, datetime) else float(written or 0)
