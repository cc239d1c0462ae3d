"""The format version of everything that the library stores, such as models and labels."""

from kmeans_dask.errors import FormatError

FORMAT_VERSION = 1


def check_version(version: object, name: str) -> None:
    """Raise unless this release reads that format version. `name` is the stored object's path."""
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade kmeans-dask."
        )
