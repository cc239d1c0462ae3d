"""The kinds of export. Each is one file here, which is imported when it is wanted."""

import importlib

from kmeans_dask.data.writers.exports.base import Exporter
from kmeans_dask.defaults import export_for


def exporter_for(path: str) -> Exporter:
    module = export_for(path) or "parquet"
    return importlib.import_module(f"{__name__}.{module}").EXPORTER
