"""How the library tells its caller of things along the way. It imports nothing heavy."""

import inspect
import itertools
import logging
import warnings
from pathlib import Path

from kmeans_dask.errors import DataWarning

_PACKAGE = str(Path(__file__).parent)


class Listener:
    """Receives messages about an input. Pass a subclass to `open_points` or `ingest`.

    This one logs notices to the logger "kmeans_dask", and issues warnings as `DataWarning`.
    """

    def notice(self, message: str) -> None:
        """How the input was understood."""
        logging.getLogger("kmeans_dask").info("%s", message)

    def warning(self, message: str) -> None:
        """The work goes on, but its result may not be what was meant."""
        ours = itertools.takewhile(lambda f: f.filename.startswith(_PACKAGE), inspect.stack(0))
        warnings.warn(message, DataWarning, stacklevel=len(list(ours)) + 1)
