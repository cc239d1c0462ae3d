"""Every error and warning that the library raises on purpose."""


class KMeansDaskError(Exception):
    """Base class of this package's errors."""


class SettingError(KMeansDaskError, ValueError):
    """A setting has no meaning, alone or beside another."""


class DataError(KMeansDaskError, ValueError):
    """The input cannot be read or clustered as it is."""


class AmbiguousInputError(DataError):
    """The input can be read in more than one way. `suggestion` holds the likeliest settings."""

    def __init__(
        self, message: str, suggestion: dict[str, object] | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.suggestion = suggestion or {}
        self.reason = reason  #: Why those settings, and what they leave out.


class EmptyInputError(DataError):
    """The input is in order, but has no rows that can be used."""


class InputNotReadyError(DataError):
    """Another process is still writing the input, or has locked it. Trying again may help."""


class AbsentColumnError(DataError):
    """A table lacks the column `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class FormatError(DataError):
    """A model or checkpoint is damaged or from a newer release, or a state is another fit's."""


class MemoryLimitError(KMeansDaskError, MemoryError):
    """The work cannot fit in the memory allowed."""


class WorkerError(KMeansDaskError, RuntimeError):
    """A Dask worker lacks a package, a version or a path that the work needs."""


class ClusterUnavailableError(KMeansDaskError, ConnectionError):
    """The Dask scheduler or all of its workers are gone. Trying again may help."""


class StoreUnavailableError(KMeansDaskError, ConnectionError):
    """A store kept failing, or did not answer, for the whole time limit. Trying again may help."""


class DataWarning(UserWarning):
    """The input can be clustered, but the result may not be what was meant."""
