"""The interface through which a run reports its notices, warnings and progress."""

from abc import ABC, abstractmethod

from kmeans_dask.events import Listener


class RunListener(Listener, ABC):
    """A `Listener` that receives a run's progress messages, as well as notices and warnings."""

    @abstractmethod
    def progress(self, message: str) -> None:
        """Report the run's current stage or iteration. The next such message replaces this one."""
