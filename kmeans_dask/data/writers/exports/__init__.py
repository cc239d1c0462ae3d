"""The kinds of export. Each is one file here, which is imported when it is wanted."""

import importlib

from kmeans_dask.data.writers.exports.base import Exporter

#: By ending. Any other gets Parquet.
_MODULES = {"csv": "csv", "tif": "geotiff", "tiff": "geotiff", "nc": "netcdf"}


def exporter_for(path: str) -> Exporter:
    module = _MODULES.get(path.rpartition(".")[2].lower(), "parquet")
    return importlib.import_module(f"{__name__}.{module}").EXPORTER
