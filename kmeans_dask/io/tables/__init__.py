"""Tables: text files and Parquet through Arrow, and the choice of their feature columns."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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


def gathered(tables: Iterable[Any], n_bytes: int) -> Iterator[list[Any]]:
    """Group Arrow tables or record batches into lists of about `n_bytes`.

    The same list is emptied and used again, so finish with it before asking for the next.
    """
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= n_bytes:
            yield held
            held.clear()  # This frees the tables, although the caller still refers to the list.
            size = 0
    if held:
        yield held
