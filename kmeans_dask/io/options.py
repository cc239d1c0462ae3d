"""`ReadOptions`: the settings that say how an input is read."""

import contextlib
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from kmeans_dask import defaults, events
from kmeans_dask.errors import SettingError
from kmeans_dask.io.resources import MapFunction

Dimension = str | int


class MissingMarkers(NamedTuple):
    """The settings that say which stored values mean missing. A model keeps those of its fit."""

    nodata: float | None = None
    null_values: tuple[str, ...] = ()

    @property
    def numbers(self) -> list[float]:
        """Every float64 that means missing, also after it has been stored as float32."""
        found = set()
        for marker in map(str, (self.nodata, *self.null_values)):
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                found |= {float(marker), float(np.float32(marker)), float(str(np.float32(marker)))}
        return sorted(filter(np.isfinite, found))


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise unless the value of the setting `name` is one of `choices`."""
    if value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise SettingError(f"{name} must be {listed}, not {value!r}.")


@dataclass(frozen=True)
class ReadOptions:
    """The settings for reading one input. Fields without a comment are those of `open_points`."""

    array: str | None = None
    format: str | None = None
    version: int | None = None
    feature_dim: Dimension | Sequence[Dimension] | None = None
    select: dict[str, Sequence[Any]] | None = None
    files_are: defaults.FilesAre | None = None
    nodata: float | None = None
    null_values: tuple[str, ...] = ()
    carry: tuple[str, ...] = ()
    columns: tuple[str, ...] | None = None
    categories: tuple[str, ...] = ()
    positional: bool = False
    id_column: str | None = None
    chunk_rows: int | None = None
    keep_gaps: bool = False
    absent_chunks: defaults.AbsentChunks = "error"
    convert_in: str | None = None
    keep_copy: bool = True
    fingerprint: defaults.Fingerprint = "files"
    listener: events.Listener = field(default_factory=events.Listener)
    skip_missing: bool = False  #: Whether `missing` is "skip".
    #: Runs work, such as converting text, on the current workers.
    map_on_workers: MapFunction = map
    #: False if only the files are wanted, for their fingerprint.
    may_read_rows: bool = True
    #: By role (weights or reference), the name of the input's own column or array that holds it.
    named: dict[str, str] = field(default_factory=dict)
    #: The given settings for text tables, which `defaults.DIALECT` lists.
    dialect: dict[str, Any] = field(default_factory=dict)
    #: Opening adds a function for each manifest that it uses. Each lists its files again, and
    #: returns their digest. Its argument says whether that covers their content.
    digests: list[Callable[[bool], str]] = field(default_factory=list)

    @classmethod
    def of(cls, columns: Sequence[str] | None = None, **settings: Any) -> "ReadOptions":
        """Return the options for these keyword arguments, where None means not given."""
        given = {name: value for name, value in settings.items() if value is not None}
        given["dialect"] = {name: given.pop(name) for name in defaults.DIALECT if name in given}
        null_values = given.get("null_values", ())
        given["null_values"] = (null_values,) if isinstance(null_values, str) else (*null_values,)
        given["carry"] = tuple(given.get("carry", ()))
        given["categories"] = categories = tuple(given.get("categories", ()))
        if columns:
            columns = [*columns, *(name for name in categories if name not in columns)]
        if isinstance(dims := given.get("feature_dim"), list | tuple):
            given["feature_dim"] = dims[0] if len(dims) == 1 else tuple(dims)
        return cls(columns=None if columns is None else tuple(columns), **given)

    def __post_init__(self) -> None:
        check_choice("absent_chunks", self.absent_chunks, get_args(defaults.AbsentChunks))
        check_choice("fingerprint", self.fingerprint, get_args(defaults.Fingerprint))
        if self.files_are is not None:
            check_choice("files_are", self.files_are, get_args(defaults.FilesAre))
        if self.chunk_rows is not None and self.chunk_rows < 1:
            raise SettingError(f"chunk_rows must be at least 1, not {self.chunk_rows}.")
        if self.nodata is not None and not isinstance(self.nodata, numbers.Real):
            raise SettingError(f"nodata must be a number, not {self.nodata!r}.")
        if not all(isinstance(text, str) for text in self.null_values):
            raise SettingError(
                f"null_values must be a list of text, not {list(self.null_values)}. For a number "
                "that means missing, set `nodata`."
            )
        for name, ends in (self.select or {}).items():
            if not isinstance(ends, list | tuple) or len(ends) != 2:
                raise SettingError(f"select needs a range [first, last] for {name}, not {ends!r}.")

    @property
    def trusts_marks(self) -> bool:
        """Whether a file's modification time or ETag is taken to change whenever the file does."""
        return self.fingerprint != "content"

    def for_companion(self) -> "ReadOptions":
        """Return the options for a file of weights or known labels, which has no `nodata`."""
        return replace(self, nodata=None)
