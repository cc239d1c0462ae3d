"""What a run tells of itself as it goes."""

from abc import ABC, abstractmethod

from kmeans_dask.events import Listener


class RunListener(Listener, ABC):
    """Besides the library's notices and warnings, it hears how far the run has come."""

    @abstractmethod
    def progress(self, message: str) -> None:
        """A message that the next one outdates."""
