"""Tables: text files and Parquet through Arrow, and the choice of their feature columns."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from kmeans_dask.io.atomic import new_file

#: The errors of a full disk, an exceeded quota and a limit on the size of a file.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def new_table_file(location: str, sync: bool = True) -> Iterator[str]:
    """Yield a local path to write, whose file is published at `location` when the block ends.

    It is `new_file`, except that an error for a full disk names the folder. The errors of Python's
    and Arrow's `write` do not say which disk is full. If `sync` is False, the file is not flushed
    to disk.
    """
    with new_file(location, sync) as path:
        try:
            yield path
        except OSError as error:
            if error.errno not in DISK_FULL or error.filename:
                raise
            raise OSError(error.errno, os.strerror(error.errno), str(Path(path).parent)) from error
