"""Every error and warning that the library raises on purpose."""

import difflib
from collections.abc import Iterable


class KMeansDaskError(Exception):
    """The base class of every error that kmeans-dask raises on purpose."""


class SettingError(KMeansDaskError, ValueError):
    """A setting has an invalid value, or conflicts with another setting."""


class DataError(KMeansDaskError, ValueError):
    """The input cannot be read or clustered as it is."""


class AmbiguousInputError(DataError):
    """The input can be read in more than one way, so a setting must choose between them.

    Attributes
    ----------
    suggestion : dict
        The read settings that are most likely to be right, by name. It may be empty.
    reason : str
        Why those settings are suggested, and which data they leave out.
    """

    def __init__(
        self, message: str, suggestion: dict[str, object] | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.suggestion = suggestion or {}
        self.reason = reason


class EmptyInputError(DataError):
    """The input can be read, but it has no rows, or every row was skipped."""


class InputNotReadyError(DataError):
    """Another process is still writing the input, or has locked it. Trying again may help."""


class AbsentColumnError(DataError):
    """A table lacks a column that a setting or a model requires.

    Attributes
    ----------
    name : str
        The name of the absent column.
    """

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class FormatError(DataError):
    """A model or checkpoint is damaged or from a newer release, or a state is from another fit."""


class MemoryLimitError(KMeansDaskError, MemoryError):
    """A computation needs more memory than the memory limit allows."""


class WorkerError(KMeansDaskError, RuntimeError):
    """A Dask worker lacks a package, has another version of one, or cannot reach a path."""


class ClusterUnavailableError(KMeansDaskError, ConnectionError):
    """The Dask scheduler or all of its workers are gone. Trying again may help."""


class StoreUnavailableError(KMeansDaskError, ConnectionError):
    """A data store failed or did not answer for the whole time limit. Trying again may help."""


class DataWarning(UserWarning):
    """A warning that the input can be clustered, but the result may not be what the user meant."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to a wrong one, or lists them."""
    close = difflib.get_close_matches(name, known := list(known), 1)
    return f"Did you mean {close[0]!r}?" if close else f"It has {known[:50]}."
