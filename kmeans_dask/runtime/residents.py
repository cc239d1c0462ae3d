"""Objects that own caches, of which a process has one copy however often they are sent to it."""

import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self


class Name(NamedTuple):
    family: str  #: The same for all that serve one executor.
    own: str

    @classmethod
    def new(cls, family: str) -> "Name":
        return cls(family, uuid.uuid4().hex)


_lock = threading.RLock()
_residents: "weakref.WeakValueDictionary[Name, Resident]" = weakref.WeakValueDictionary()


class Resident(ABC):
    """Only its description is pickled. So it arrives empty, unless it lives there already."""

    def __init__(self, name: Name, *description: Any) -> None:
        """The arguments are those of the subclass, which calls this last."""
        self.name = name
        self._description = description
        _residents[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (type(self), self.name, *self._description)

    @abstractmethod
    def close(self) -> None:
        """Free what it holds, for good."""

    @classmethod
    def here(cls, family: str | None = None) -> list[Self]:
        """Those in this process."""
        living = (reference() for reference in _residents.valuerefs())
        return [r for r in living if isinstance(r, cls) and family in (None, r.name.family)]


def _arrive(kind: type[Resident], name: Name, *description: Any) -> Resident:
    with _lock:
        return _residents.get(name) or kind(name, *description)


def close_family(family: str) -> None:
    for resident in Resident.here(family):
        resident.close()
