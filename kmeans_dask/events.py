"""`Listener`, which receives the library's notices and warnings. It loads no numeric library."""

import inspect
import logging
import warnings
from pathlib import Path

from kmeans_dask.errors import DataWarning

_PACKAGE = str(Path(__file__).parent)


class Listener:
    """A receiver of the notices and warnings about an input, and about fits on that input.

    By default, notices go to the logger "kmeans_dask" at level INFO, and warnings are issued as
    `DataWarning`. To handle them yourself, override `notice` or `warning`, and pass an instance to
    `open_points`, `ingest` or `run_job` as `listener`.

    Examples
    --------
    >>> from kmeans_dask import KMeans, Listener, open_points
    >>> class Printer(Listener):
    ...     def warning(self, message):
    ...         print(message)
    >>> model = KMeans(2).fit(open_points([[1.0], [1.0], [1.0]], listener=Printer()))
    Only 1 of n_clusters=2 clusters have rows: there are only 1 distinct points.
    """

    def notice(self, message: str) -> None:
        """Receive information that needs no action, such as which columns became features.

        Parameters
        ----------
        message : str
            The notice, as text for the user.
        """
        logging.getLogger("kmeans_dask").info("%s", message)

    def progress(self, message: str) -> None:
        """Receive a job's current stage or iteration. By default it is passed on to `notice`.

        Parameters
        ----------
        message : str
            The stage or iteration, as text for the user. The next such message replaces it.
        """
        self.notice(message)

    def warning(self, message: str) -> None:
        """Receive a warning: the work continues, but its result may not be what the user meant.

        Parameters
        ----------
        message : str
            The warning, as text for the user.
        """
        # The warning points at the first calling line that is outside this package.
        is_inside = [frame.filename.startswith(_PACKAGE) for frame in inspect.stack(0)]
        warnings.warn(message, DataWarning, stacklevel=is_inside.index(False) + 1)
