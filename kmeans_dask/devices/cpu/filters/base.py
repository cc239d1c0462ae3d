"""The interface of a filter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kmeans_dask.exact.arrays import Array


@dataclass(frozen=True, eq=False)
class Filter(ABC):
    n_features: int
    #: Its number in compiled code.
    code: ClassVar[int]

    @property
    @abstractmethod
    def words(self) -> int:
        """32-bit words in a packed vector. Each takes one instruction for a row and a panel."""

    @property
    @abstractmethod
    def error(self) -> float:
        """ε."""

    @property
    @abstractmethod
    def packing_cycles(self) -> float:
        """For one row, beyond bringing it into the frame."""

    @property
    def basis(self) -> Array | None:
        return None

    def doubt(self, probes: Array, centres: Array) -> Array:
        """About how far the lower bound falls short, for each of `probes` and each centre."""
        return self.error * (squared_norms(probes)[:, None] + squared_norms(centres))


def squared_norms(vectors: Array) -> Array:
    return (vectors * vectors).sum(axis=1)
