"""What the caller wants from an input."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener


@dataclass(frozen=True)
class Request:
    """The fields are arguments of `open_points`, unless they say otherwise."""

    array: str | None = None
    feature_dim: str | int | None = None
    columns: tuple[str, ...] | None = None
    positional: bool = False
    id_column: str | None = None
    absent_chunks: defaults.AbsentChunks = "warn"
    convert_in: str | None = None
    keep_copy: bool = True
    fingerprint: defaults.Fingerprint = "files"
    listener: Listener = field(default_factory=Listener)
    #: By role, the members of the input that hold one number per row.
    named: dict[str, str] = field(default_factory=dict)
    #: Those of `defaults.DIALECT` that are given.
    dialect: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: Sequence[str] | None = None, **settings: Any) -> "Request":
        """A setting that is None is one that is not given."""
        given = {name: value for name, value in settings.items() if value is not None}
        dialect: dict[str, Any] = {
            name: given.pop(name) for name in defaults.DIALECT if name in given
        }
        return cls(columns=None if columns is None else tuple(columns), dialect=dialect, **given)

    def __post_init__(self) -> None:
        if self.absent_chunks not in get_args(defaults.AbsentChunks):
            raise SettingError(
                f"absent_chunks must be error, warn or fill, not {self.absent_chunks!r}."
            )
        if self.fingerprint not in get_args(defaults.Fingerprint):
            raise SettingError(f"fingerprint must be files or content, not {self.fingerprint!r}.")

    def given_settings(self) -> list[str]:
        """Of those that only some formats have."""
        optional = ("array", "feature_dim", "id_column")
        return [name for name in optional if getattr(self, name) is not None] + list(self.dialect)
