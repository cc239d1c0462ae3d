"""NumPy's .npy files, alone or as shards, and sparse .npz files from `scipy.sparse.save_npz`."""

import functools
import math
import zipfile
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError
from kmeans_dask.io import cf, grids, joining
from kmeans_dask.io.formats.base import ARRAY_SETTINGS, Format, Opened, has_ending
from kmeans_dask.io.formats.sparse import SparseSource
from kmeans_dask.io.manifest import Manifest, StoredFile
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, check_numbers

#: The .npy format has no name for bfloat16, so NumPy saves it as two bytes of no type.
_BFLOAT16 = np.dtype("V2")


def npy_reader(manifest: Manifest, options: ReadOptions) -> grids.ArrayReader:
    """Return a reader of a manifest's .npy files, joined along their first axis."""
    name = manifest.name
    files = manifest.stored_files("a .npy file of numbers", options.trusts_marks)
    arrays = [NpyReader(file, options) for file in files]
    if any(array.stored_dtype == _BFLOAT16 for array in arrays):
        options.listener.notice(f"{name} holds two bytes of no type, which are read as bfloat16.")
    filled = [array for array in arrays if 0 not in array.shape] or arrays[:1]
    return filled[0] if len(filled) == 1 else joining.JoinedArrays(name, filled, 0)


def read_header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read a .npy header, and return the shape, whether it is in Fortran order, and the dtype."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


class NpyReader(grids.ArrayReader):
    """One .npy file. A local file is memory-mapped, and a remote one is read by byte ranges.

    The file is mapped anew for each read, so that pages already read do not count as the process's
    memory.
    """

    def __init__(self, file: StoredFile, options: ReadOptions) -> None:
        self.name, self._file, self._nodata = file.name, file, options.nodata
        with file.reading(), file.open() as stream:
            self.shape, self._is_fortran, self.stored_dtype = read_header(stream)
            self._offset = stream.tell()
            if self._offset + math.prod(self.shape) * self.stored_dtype.itemsize > file.size:
                raise ValueError("it is shorter than its header says")
        if self.stored_dtype != _BFLOAT16:
            check_numbers(self.stored_dtype, self.name)
        if file.is_remote and self._is_fortran:
            raise DataError(
                f"{self.name} is in Fortran's order, so its rows cannot be fetched by range. Copy "
                "it to a file system, or save it in C order."
            )
        self.dtype = self._decoded(np.zeros(1, self.stored_dtype)).dtype
        self.masked = self._nodata is not None
        self.is_remote, self.lies_ready = file.is_remote, not file.is_remote
        # A byte range can only select along the first axis.
        self.unit = (1, *self.shape[1:]) if file.is_remote else (1,) * len(self.shape)

    def _decoded(self, values: Array) -> Array:
        """Convert bfloat16 to float32, and replace the `nodata` value by NaN."""
        if values.dtype == _BFLOAT16:
            import ml_dtypes

            values = values.view(ml_dtypes.bfloat16).astype(np.float32)
        return cf.without_nodata(values, self._nodata)

    def read(self, selection: tuple[Any, ...]) -> Array:
        self._file.confirm()  # Reading the memory map of a truncated file would kill the process.
        with self._file.reading():
            if self.is_remote:
                return self._decoded(self._fetched(selection[0])[(slice(None), *selection[1:])])
            order: Any = "F" if self._is_fortran else "C"
            mapped = np.memmap(self.name, self.stored_dtype, "r", self._offset, self.shape, order)
            return self._decoded(np.array(mapped[selection]))

    def _fetched(self, rows: slice) -> Array:
        """Fetch a range of the first axis from a remote file."""
        row_bytes = math.prod(self.shape[1:]) * self.stored_dtype.itemsize
        data = self._file.read(*(self._offset + row * row_bytes for row in (rows.start, rows.stop)))
        shape = (rows.stop - rows.start, *self.shape[1:])
        return np.frombuffer(data, self.stored_dtype).reshape(shape)

    def probe(self) -> None:
        self._file.confirm()


def _open_npy(data: Manifest, options: ReadOptions) -> Opened:
    """Open one .npy file, or several whose rows follow one another."""
    rows = grids.source_of(array := npy_reader(data, options), options)
    needs_rows_first = isinstance(array, joining.JoinedArrays) or array.is_remote
    if needs_rows_first and rows.feature_axis == 0:
        raise DataError(
            f"{array.name} is read by rows along its first dimension, so that cannot be "
            "`feature_dim`. Save the rows that way, or give one file on a file system."
        )
    return Opened(rows)


class _NpzArray(grids.ArrayReader):
    """One array inside a .npz file. It can only be read whole."""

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


def _open_npz(data: Manifest, options: ReadOptions) -> Opened:
    """Open a CSR or CSC matrix in a .npz file, as `scipy.sparse.save_npz` writes it."""
    file = data.single_file("a sparse .npz file", options.trusts_marks)
    with file.reading(), file.open() as source, np.load(source) as archive:
        if "format" not in archive or "shape" not in archive:
            raise DataError(
                f"{file.name} holds the arrays {list(archive)[:20]}, and no sparse matrix. "
                "Save dense rows with `numpy.save`."
            )
        form, shape = archive["format"].astype(str).item(), tuple(archive["shape"].tolist())
    if form not in ("csr", "csc") or len(shape) != 2:
        raise DataError(
            f"{file.name} holds a matrix of shape {shape} in the form {form}. Save its rows "
            "after `.tocsr()`."
        )
    open_array = functools.partial(_NpzArray, file)
    return Opened(SparseSource(file.name, open_array, shape, form == "csc", options))


def _column(data: Manifest, role: str, shape: tuple[int, ...], options: ReadOptions) -> Source:
    """Open .npy files as one weight or reference label for each row of a grid of `shape`."""
    return grids.column_source(npy_reader(data, options), shape)


_SETTINGS = ARRAY_SETTINGS | {"id_column"}
NPY = Format("npy", has_ending("npy"), _open_npy, _SETTINGS, has_shards=True, open_column=_column)
NPZ = Format("npz", has_ending("npz"), _open_npz, ARRAY_SETTINGS)
