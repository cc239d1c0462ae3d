"""The version of all that the library stores."""

from kmeans_dask.errors import FormatError

FORMAT_VERSION = 1


def check_version(version: object, name: str) -> None:
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade kmeans-dask."
        )
