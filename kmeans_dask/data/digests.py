"""A digest of files that changes whenever they do."""

import hashlib
import time
from collections.abc import Callable

from kmeans_dask.locations.file_versions import FileVersion

#: A little over the tick of a clock that counts whole seconds.
_TICK_SECONDS = 1.05


class FilesDigest:
    """It covers each file's name, size and ETag or time, and its bytes where there is neither."""

    def __init__(self, content: bool, extra: object = None) -> None:
        self._content = content
        self._total = hashlib.sha256(repr(extra).encode())
        self._settled_at = 0.0

    def add(self, name: str, version: FileVersion, hash_content: Callable[[], str]) -> None:
        if self._content or not version.mark:
            self._total.update(repr((name, hash_content())).encode())
            return
        self._total.update(repr((name, version.size, version.mark)).encode())
        if version.is_fresh:
            self._settled_at = time.monotonic() + _TICK_SECONDS

    def finish(self) -> str:
        """Two writes in one second can get the same time, so that second is waited out.

        What is read afterwards is then the last write with this time, or has a later one.
        """
        time.sleep(max(0, self._settled_at - time.monotonic()))
        return self._total.hexdigest()
