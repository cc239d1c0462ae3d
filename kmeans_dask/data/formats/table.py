"""CSV and Parquet files. They are converted to Zarr, which is then read in their place."""

import os
import re
from dataclasses import replace
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.data.formats.base import Format, is_location
from kmeans_dask.data.formats.zarr_store import ZarrFormat
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Ids, Source
from kmeans_dask.data.tables.listing import table_files
from kmeans_dask.locations import absolute

_ENDINGS = re.compile(r"(?i)\.(parquet|pq|(csv|tsv|txt)(\.gz|\.zst)?)$")


class TableFormat(Format):
    is_stored = True
    is_table = True
    settings = frozenset({"id_column", *defaults.DIALECT})

    def recognises(self, data: Any) -> bool:
        return is_location(data) and bool(_ENDINGS.search(os.fspath(data)))

    def open(self, data: Any, request: Request) -> dict[str, Source]:
        from kmeans_dask.data.writers.conversions import converted

        copy = converted(data, request)
        sources = ZarrFormat().open(copy.location, replace(request, columns=None))
        sources["rows"].name = f"{absolute(data)} (counting its rows from 0)"
        sources["rows"].copy = copy
        return sources

    def ids(self, data: Any, request: Request) -> Ids | None:
        from kmeans_dask.data.writers.conversions import converted

        if request.id_column is None:
            return None
        copy = converted(data, request)
        ids = ZarrFormat().ids(copy.location, request)
        return ids and ids._replace(copy=copy)

    def files(self, data: Any, id_column: str | None) -> list[str]:
        return table_files(data)
