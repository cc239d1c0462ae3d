"""`Dataset`, the immutable description of an input, and the size of its chunks."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, ceil_div, working_dtype
from kmeans_dask.backends.reference.rows import dense
from kmeans_dask.errors import SettingError
from kmeans_dask.io import columns, manifest, options, resources
from kmeans_dask.io.source import BlockSizes, Source, StoredSource, regions

#: Values in a chunk: enough to hide Python's cost per chunk, and few enough for the L3 cache.
_CHUNK_VALUES = 2**20
#: With fewer rows, the work on each of a wide chunk's columns would outweigh that on its values.
_FEWEST_ROWS = 64
#: Labels, distances and random keys take memory for each row, however few features it has.
_MOST_ROWS = 2**18
#: A small input is still cut into 16 chunks for the cores to share, but none under 1,024 rows.
_FEWEST_CHUNKS, _SMALL_CHUNK_ROWS = 16, 1024
#: Sparse rows get fewer chunks, since the work on each also loops over all the features.
_FEWEST_SPARSE_CHUNKS = 4
#: A chunk of sparse rows is cut only past this multiple of the usual bytes, so that rows of
#: ordinary lengths keep even chunks.
_MOST_EXCESS = 1.5
#: A preview reads few blocks, and keeps enough rows to judge each column's standard deviation.
_PREVIEW_BLOCKS, _PREVIEW_ROWS_PER_BLOCK = 8, 2048


def most_chunk_rows(n_features: int) -> int:
    """Return the number of rows in a full chunk of dense rows with this many features."""
    return min(max(_CHUNK_VALUES // n_features, _FEWEST_ROWS), _MOST_ROWS)


def auto_chunk_rows(rows: Source) -> int:
    """Return the default number of rows in a chunk of this source."""
    fewest = _FEWEST_SPARSE_CHUNKS if rows.is_sparse else _FEWEST_CHUNKS
    shared = max(_SMALL_CHUNK_ROWS, ceil_div(rows.n_rows, fewest))
    return min(most_chunk_rows(ceil_div(rows.row_bytes(8), 8)), shared)


@dataclass(frozen=True, eq=False)
class Dataset:
    """An input's sources and the settings for reading them. Workers get a copy of it."""

    sources: dict[str, Source]  #: "rows", and perhaps "weights" and "reference", on one grid.
    chunk_rows: int
    skip_missing: bool = False
    ids: columns.Column | None = None  #: The column that identifies each row in an export.
    carried: tuple[columns.Column, ...] = ()
    keep_gaps: bool = False  #: Whether NaN stays in the rows, for imputation to fill in.
    #: By name, the original column of each feature whose values are category codes.
    categories: dict[str, columns.Column] = field(default_factory=dict)
    markers: options.MissingMarkers = field(default_factory=options.MissingMarkers)
    digests: tuple[Callable[[bool], str], ...] = ()  #: See `ReadOptions.digests`.

    @property
    def rows(self) -> Source:
        return self.sources["rows"]

    @property
    def exported_columns(self) -> list[columns.Column]:
        """The ids, if there are any, and then the carried columns."""
        return list(filter(None, (self.ids, *self.carried)))

    def column(self, name: str) -> columns.Column:
        """Return the ids or a carried column, by the name under which it was asked for."""
        plain = unicodedata.normalize("NFC", name.strip())
        for spelling in (name, plain, name.rpartition("/")[2]):
            if found := [column for column in self.exported_columns if column.name == spelling]:
                return found[0]
        raise SettingError(f"X was opened without {name!r}. Give it to open_points, in `carry`.")

    @property
    def may_skip_rows(self) -> bool:
        return self.skip_missing or any(source.masked for source in self.sources.values())

    @property
    def nbytes(self) -> int:
        """The bytes of all the rows once they are decoded."""
        return self.bytes_as(self.rows.row_bytes(working_dtype(self.rows.dtype).itemsize))

    def bytes_as(self, row_bytes: int) -> int:
        """Return the input's bytes, with weights and known labels, if a row takes `row_bytes`."""
        return self.rows.n_rows * (row_bytes + 8 * (len(self.sources) - 1))

    def without(self, role: str) -> "Dataset":
        """Return a copy of the dataset without one source: `role` is "weights" or "reference"."""
        return replace(self, sources={r: source for r, source in self.sources.items() if r != role})

    def block_sizes(self) -> BlockSizes:
        return self.rows.block_sizes(self.chunk_rows)

    def read_sizes(self) -> BlockSizes:
        """Return the sizes of the blocks in which the rows are read.

        They equal `block_sizes()`, except that a block of unusually long sparse rows is split into
        smaller ones, to limit memory.
        """
        blocks = self.block_sizes()
        if (row_sizes := self.rows.row_sizes) is None:
            return blocks
        chunk_bytes = max(8 * _CHUNK_VALUES, self.chunk_rows * self.rows.row_bytes(8))
        sizes: list[int] = []
        for (rows,) in regions(blocks):
            size = rows.stop - rows.start
            chunk_edges = np.linspace(rows.start, rows.stop, ceil_div(size, self.chunk_rows) + 1)
            largest = np.diff(row_sizes.bytes_before(chunk_edges)).max()
            is_too_large = largest > _MOST_EXCESS * chunk_bytes
            sizes += row_sizes.split(rows, chunk_bytes) if is_too_large else [size]
        return (tuple(sizes),)

    def task_sizes(self) -> BlockSizes:
        """Return the block sizes to use when each block is read by a separate Dask task.

        If the source can start reading quickly only at certain rows, every block starts at one of
        those. Otherwise the sizes equal `read_sizes()`.
        """
        if (cuts := self.rows.task_cuts()) is None:
            return self.read_sizes()
        tasks = resources.task_slices(self.rows.n_rows, self.chunk_rows, cuts)
        return (tuple(rows.stop - rows.start for rows in tasks),)

    def fingerprint(self, content: bool = False) -> str:
        """Return a digest of the input's files as they are now. Raise if it is not stored in files.

        With `content`, the files' bytes are hashed, instead of their sizes and ETags or times.
        """
        if not self.digests or not all(isinstance(s, StoredSource) for s in self.sources.values()):
            raise SettingError("Only stored input has a fingerprint.")
        digests = [digest(content) for digest in self.digests]
        return manifest.digest_files((), str, content, (digests, self.rows.feature_names))

    def preview(self) -> Array:
        """Return a small sample of the rows as a dense array, in which missing values stay NaN.

        It takes evenly spaced rows from a few evenly spaced blocks. Raise if the input is not
        stored in files.
        """
        if not isinstance(self.rows, StoredSource):
            raise SettingError("Only stored input has a preview.")
        blocks, found = regions(self.read_sizes()), []
        most = min(_PREVIEW_ROWS_PER_BLOCK, ceil_div(2 * _CHUNK_VALUES, self.rows.n_features))
        for block in np.unique(np.linspace(0, len(blocks) - 1, _PREVIEW_BLOCKS).astype(int)):
            rows = self.rows.read(blocks[block])
            found.append(dense(rows[:: ceil_div(len(rows), most)]))
        return np.concatenate(found)
