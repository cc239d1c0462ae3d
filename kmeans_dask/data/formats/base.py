"""The interface of a format."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Ids, Source
from kmeans_dask.errors import DataError, SettingError


class Format(ABC):
    #: Whether the data lies in files, which have a fingerprint and may hold named members.
    is_stored: ClassVar[bool] = False
    #: Whether it is converted to Zarr when it is opened.
    is_table: ClassVar[bool] = False
    #: Those of `Request.given_settings` that have a meaning here.
    settings: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def recognises(self, data: Any) -> bool:
        """Whether this format should open a path or an object, judged without reading it."""

    @abstractmethod
    def open(self, data: Any, request: Request) -> dict[str, Source]:
        """By role, the "rows" and each of `request.named`."""

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        """One number for each row of another input, whose rows have that shape."""
        raise DataError(f"{data} cannot hold the {role}. Give a Zarr array or a .npy file.")

    def ids(self, data: Any, request: Request) -> Ids | None:
        """The column `request.id_column`, or else the ids that the data brings."""
        if request.id_column:
            raise DataError(f"`id_column` needs a table or a Zarr group, and {data} is neither.")
        return None

    def files(self, data: Any, id_column: str | None) -> list[str]:
        """The files that are read besides those that the sources name."""
        return []

    def check_settings(self, data: Any, given: Iterable[str]) -> None:
        for name in given:
            if name not in self.settings:
                what = data if is_location(data) else f"a {type(data).__name__}"
                raise SettingError(f"{name} has no meaning for {what}. Leave it out.")


def is_location(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """An instance check that imports nothing."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))
