"""A file whose every read confirms that it is as it was when it was opened."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kmeans_dask.errors import DataError, InputNotReadyError, KMeansDaskError, SettingError
from kmeans_dask.locations import Location, absolute, filesystem, is_url
from kmeans_dask.locations.file_systems import is_http
from kmeans_dask.locations.file_versions import FileVersion

#: Libraries ask a remote file for what they need, so little is fetched beyond it.
_READ_AHEAD = 2**16


class StoredFile:
    def __init__(
        self,
        location: Location,
        kind: str,
        trust_marks: bool = True,
        version: FileVersion | None = None,
    ) -> None:
        """`kind` is what messages call its format, and `version` what a manifest says of it.

        Without `trust_marks`, its ETag and its time may change, and only its size is confirmed.
        """
        self.name = os.fspath(location) if version else absolute(location)
        self.kind = kind
        self.is_remote = is_url(self.name)
        self._trust_marks = trust_marks
        if (version := version or self._version_now()) is None:
            raise DataError(f"{self.name} does not exist. Check the path.")
        self.version = version
        self.size: int = version.size or 0

    def _version_now(self) -> FileVersion | None:
        if not self.is_remote:
            return FileVersion.of_path(self.name)
        fs, path = filesystem(self.name)
        try:
            return FileVersion.of(fs.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def is_on_the_web(self) -> bool:
        """There, a server may ignore ranges."""
        return self.is_remote and is_http(filesystem(self.name)[0])

    def confirm(self) -> None:
        if (version := self._version_now()) is None:
            raise DataError(
                f"{self.name} has gone since it was opened: it was moved or removed, or this "
                "process cannot see it. Restore it, or open it where it is now."
            )
        has_new_mark = self._trust_marks and version.mark != self.version.mark
        if has_new_mark or version.size != self.version.size:
            raise DataError(
                f"{self.name} has changed since it was opened. Open it again when it is complete."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a library's work on the file. Its errors become ours."""
        try:
            yield
        except (MemoryError, KMeansDaskError):
            raise
        except BlockingIOError as error:  # HDF5 locks a file that is open for writing.
            raise InputNotReadyError(
                f"{self.name} is locked by another process that is writing it. Try again when "
                "that process has closed it."
            ) from error
        except PermissionError as error:
            raise DataError(f"Cannot read {self.name}: {error}. Check its permissions.") from error
        except Exception as error:  # Each library has its own.
            self.confirm()
            reason = str(error.__cause__ or error).strip().rstrip(".")[:300]
            raise DataError(
                f"Cannot read {self.name} as {self.kind}: {reason}. If it is damaged or cut short, "
                "restore or rewrite it. If it is of another kind, set `format`."
            ) from error
        self.confirm()

    def open(self) -> Any:
        fs, path = filesystem(self.name)
        return fs.open(path, block_size=_READ_AHEAD) if self.is_remote else Path(path).open("rb")

    @contextlib.contextmanager
    def for_library(self) -> Iterator[Any]:
        """As `reading`, with a path where there is one, and otherwise an open file."""
        with self.reading(), contextlib.ExitStack() as stack:
            yield stack.enter_context(self.open()) if self.is_remote else self.name

    def read(self, start: int, stop: int) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(stop - start)


def library(module: str, extra: str, location: Location) -> Any:
    """A package that only some formats need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingError(
            f"{location} needs the package {module}, here and on every worker. Install it with "
            f"`pip install 'kmeans-dask[{extra}]'`."
        ) from error
