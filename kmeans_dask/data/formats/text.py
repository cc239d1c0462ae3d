"""CSV and other text tables. They are converted once, and the copy is read in their place."""

import functools
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.listing import Snapshot
from kmeans_dask.data.request import Request
from kmeans_dask.locations import absolute


class TextFormat(FileFormat):
    name = "csv"
    endings = r"(csv|tsv|txt)(\.gz|\.zst|\.bz2)?"
    is_table = has_shards = True
    settings = frozenset({"id_column", "nodata", "null_values", *defaults.DIALECT})

    def open(self, data: Any, request: Request) -> Opened:
        from kmeans_dask.data.tables.conversions import open_pieces
        from kmeans_dask.data.tables.kept_copies import converted

        name = absolute(data)
        snapshot = Snapshot.take(
            name, functools.partial(self.files, name), not request.trusts_marks
        )
        return Opened(*open_pieces(name, *converted(snapshot, request), request))

    def likely_categories(self, data: Any, request: Request) -> dict[str, int]:
        from kmeans_dask.data.tables.columns import few_valued
        from kmeans_dask.data.tables.conversions import text_files

        files = text_files(self.files(absolute(data)), request)
        return next((few_valued(file) for file in files if file.first_rows), {})
