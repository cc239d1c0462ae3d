"""Parquet: a file, a glob, or a folder that may be partitioned. Nothing is converted."""

from typing import Any

from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.formats.text import TextFormat
from kmeans_dask.data.request import Request
from kmeans_dask.locations import absolute, filesystem


class ParquetFormat(FileFormat):
    name = "parquet"
    endings = "parquet|pq"
    is_table = has_shards = True
    settings = TextFormat.settings  # Released jobs may have those of text, and get a warning.

    def members(self, data: Any, request: Request) -> Any:
        from kmeans_dask.data.tables.parquet_files import ParquetFiles

        return ParquetFiles(absolute(data), self.files(data), request.trusts_marks)

    def open(self, data: Any, request: Request) -> Opened:
        from kmeans_dask.data.tables.columns import layout_of
        from kmeans_dask.data.tables.parquet_rows import ParquetRows

        self.warn_of_dialect(request)
        files = self.members(data, request)
        fs, path = filesystem(data)
        if not files.files[0].file.is_on_the_web and fs.exists(f"{path}/_delta_log"):
            request.listener.warning(
                f"{data} is a Delta table, and its log is not read, so rows that it has removed "
                "count too. Vacuum it, or export it as plain Parquet."
            )
        return Opened(ParquetRows(files, layout_of(files.heads(), request), request), files)

    def likely_categories(self, data: Any, request: Request) -> dict[str, int]:
        from kmeans_dask.data.tables.columns import few_valued

        return few_valued(self.members(data, request).heads()[0])

    @staticmethod
    def warn_of_dialect(request: Request) -> None:
        from kmeans_dask.data.tables.dialects import Dialect

        for key, value in vars(Dialect(**request.dialect)).items():
            if value != getattr(Dialect(), key):
                request.listener.warning(f"{key} has no meaning for Parquet. Leave it out.")
