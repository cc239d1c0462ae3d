"""A sparse matrix as `scipy.sparse.save_npz` writes it. Its arrays can only be read whole."""

import zipfile
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.npy_files import read_header
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import check_numbers
from kmeans_dask.data.sparse_sources import SparseSource
from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class _Member(Layer):
    def __init__(self, file: StoredFile, member: str) -> None:
        self.name, self._file, self._member = file.name, file, member
        with file.for_library() as source, zipfile.ZipFile(source) as archive:
            self.shape, _, self.dtype = read_header(archive.open(f"{member}.npy"))
        check_numbers(self.dtype, self.name)
        self.unit = self.shape

    def read(self, selection: tuple[Any, ...]) -> Array:
        with self._file.reading(), self._file.open() as source, np.load(source) as archive:
            return archive[self._member][selection]

    def probe(self) -> None:
        self._file.confirm()


class NpzFormat(FileFormat):
    name = endings = "npz"

    def open(self, data: Any, request: Request) -> Opened:
        file = self.one_file(data, "a sparse .npz file", request)
        with file.reading(), file.open() as source, np.load(source) as archive:
            if "format" not in archive or "shape" not in archive:
                raise DataError(
                    f"{file.name} holds the arrays {list(archive)[:20]}, and no sparse matrix. "
                    "Save dense rows with `numpy.save`."
                )
            form = archive["format"].astype(str).item()
            shape = tuple(archive["shape"].tolist())
        if form not in ("csr", "csc") or len(shape) != 2:
            raise DataError(
                f"{file.name} holds a matrix of shape {shape} in the form {form}. Save its rows "
                "after `.tocsr()`."
            )
        layers: Any = tuple(_Member(file, part) for part in ("data", "indices", "indptr"))
        return Opened(SparseSource(file.name, layers, shape, form == "csc", request))
