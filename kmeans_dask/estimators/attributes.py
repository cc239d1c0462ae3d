"""Fitted attributes, as views of the model that an estimator holds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sklearn.exceptions import NotFittedError

#: No attribute has this value, and a pickle keeps it without naming a module of ours.
_DELETED = Ellipsis


@dataclass
class Fitted:
    """`read` takes the model. `write` takes it and a value, and gives the model to hold instead.

    Without `write`, or before a fit, an assigned value only hides the attribute until the next fit.
    """

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None
    #: Gives the model without this attribute, if `del` should change more than what shows.
    remove: Callable[[Any], Any] | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if vars(estimator).get(self.name) is _DELETED:
            raise AttributeError(f"{self.name} has been deleted.")
        if self.name in vars(estimator):
            return vars(estimator)[self.name]
        if not estimator.__sklearn_is_fitted__():
            raise NotFittedError(f"{type(estimator).__name__} has no {self.name} before `fit`.")
        return self.read(estimator._current())

    def __set__(self, estimator: Any, value: Any) -> None:
        if self.write and estimator.__sklearn_is_fitted__():
            estimator._model = self.write(estimator._current(), value)
            vars(estimator).pop(self.name, None)
        else:
            vars(estimator)[self.name] = value

    def __delete__(self, estimator: Any) -> None:
        if self.remove and estimator.__sklearn_is_fitted__():
            estimator._model = self.remove(estimator._current())
        else:
            vars(estimator)[self.name] = _DELETED


def of_record(field: str) -> Fitted:
    """One field of the model's record of its fit."""

    def write(model: Any, value: Any) -> Any:
        return replace(model, record=replace(model.record, **{field: value}))

    return Fitted(lambda model: getattr(model.record, field), write)
