"""CSV and other text tables. They are converted once, and the copy is read in their place."""

from kmeans_dask import defaults
from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.request import Request


class TextFormat(FileFormat):
    name = "csv"
    endings = r"(csv|tsv|txt)(\.gz|\.zst|\.bz2)?"
    is_table = has_shards = True
    settings = frozenset({"id_column", "nodata", "null_values", *defaults.DIALECT})

    def open(self, data: Manifest, request: Request) -> Opened:
        from kmeans_dask.data.tables.conversions import open_pieces
        from kmeans_dask.data.tables.kept_copies import converted

        return Opened(*open_pieces(data.name, *converted(data, request), request))

    def likely_categories(self, data: Manifest, request: Request) -> dict[str, int]:
        from kmeans_dask.data.tables.columns import few_valued
        from kmeans_dask.data.tables.conversions import text_files

        files = text_files(data, request)
        return next((few_valued(file) for file in files if file.first_rows), {})
