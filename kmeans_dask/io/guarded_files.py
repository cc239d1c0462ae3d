"""Python files for GDAL and HDF5, which do not report a failed read or write reliably.

GDAL passes over a side file that it cannot read, and rasterio over a write that fails at closing.
HDF5 crashes the process after a failed write. So these files raise nothing to the library. They
record each error, and `deferred_errors` raises the first one when the library has finished.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_errors() -> Iterator[list[Exception]]:
    """Yield a list for errors, and raise its first error at the end of the block.

    That error replaces any exception from the block, which it probably caused.
    """
    errors: list[Exception] = []
    try:
        yield errors
    finally:
        if errors:
            raise errors[0]


class GuardedFile(io.RawIOBase):
    """A wrapper of an open, unbuffered file that appends errors to a list and raises none.

    It equals only itself. rasterio keeps its open files in a dictionary, and crashes if two are
    equal, as two fsspec files of one path are.
    """

    def __init__(self, file: Any, errors: list[Exception]) -> None:
        self._file, self._errors = file, errors

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the wrapped file. If it fails, record the error and return 0."""
        try:
            return getattr(self._file, method)(*arguments)
        except Exception as error:  # Each file system has its own exception classes.
            self._errors.append(error)
            return 0

    def readinto(self, buffer: Any) -> int:
        return self._call("readinto", buffer)

    def write(self, data: Any) -> int:
        """Write all the bytes. After an error, only seek past them, and still report success."""
        left = whole = memoryview(data).cast("B")
        while left and not self._errors:
            left = left[self._call("write", left) :]
        self.seek(len(left), io.SEEK_CUR)
        return len(whole)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._call("seek", offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._call("truncate", size)

    def close(self) -> None:
        self._call("close")
        super().close()
