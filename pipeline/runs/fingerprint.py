"""What decides a run's result. Equal fingerprints mean that nothing needs to be done again."""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
from dataclasses import dataclass
from typing import Any

import kmeans_dask
from kmeans_dask.defaults import PACKAGES, READERS
from pipeline.config.schema import Job

_NO_EFFECT: Any = {
    "name": True,
    "compute": True,
    "schedule": True,
    "output": {"path", "keep_last", "incremental", "metrics_file"},
}


def versions() -> dict[str, str]:
    found = {"kmeans-dask": kmeans_dask.__version__, "python": platform.python_version()}
    for name in (*PACKAGES, *READERS, "scikit-learn", "deltalake", "pyiceberg"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # An optional reader.
            found[name] = importlib.metadata.version(name)
    return found


def short_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Fingerprint:
    settings: str
    versions: str
    input: str

    @classmethod
    def of(cls, job: Job, input_digest: str) -> "Fingerprint":
        settings = job.model_dump(exclude=_NO_EFFECT)
        return cls(short_digest(settings), short_digest(versions()), input_digest)

    def __str__(self) -> str:
        return short_digest([self.settings, self.versions, self.input])
