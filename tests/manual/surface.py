"""All that the docs show a user's program, one fact to a line."""

import dataclasses
import inspect
import json
import typing

import click
import numpy as np

import kmeans_dask
from kmeans_dask import errors
from kmeans_pipeline import run_job
from kmeans_pipeline.cli.main import main
from kmeans_pipeline.config.loader import keys_of

#: Members of `Points` that are for the library's own code, and that no doc shows.
INTERNAL = {
    *("__init__", "backend", "dataset", "encoded", "executor", "has_weights", "plan", "raw"),
    *("run", "run_together", "through", "transforms", "will_be_reused", "workload"),
}
PRIVATE = {f"Points.{name}" for name in INTERNAL}
#: These two estimators take neither setting, and only inherit a constant of that name.
PRIVATE |= {
    f"{a}KMeans.{b}" for a in ("Balanced", "MiniBatch") for b in ("min_improvement", "sample_size")
}
PRIVATE.add("HierarchicalKMeans.init")  # A tree takes no `init`, and likewise inherits one.
ROWS = np.array([(2, 10), (2, 5), (8, 4), (5, 8), (7, 5), (6, 4), (1, 2), (4, 9)], float)


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_place = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        yield f"{name}({parameter.name}) {f'place {place}' if by_place else 'named'} {default}"


def members(name, kind):
    """Those that we define, with an instance's attributes."""
    names = {n for base in kind.__mro__ if "kmeans_dask" in base.__module__ for n in vars(base)}
    if hasattr(kind, "fit"):
        names |= {"fit_transform", "get_params", "set_params", "get_feature_names_out"}
        instance = (kind(2) if hasattr(kind, "predict") else kind()).fit(ROWS)
        names |= set(vars(instance))
    elif name == "Points":
        names |= set(vars(kmeans_dask.open_points(ROWS)))
    elif dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for member in names:
        public = member in ("__init__", "__enter__") or not member.startswith("_")
        if not public or f"{name}.{member}" in PRIVATE or member.endswith("_request"):
            continue
        found = getattr(kind, member, None)
        if inspect.isfunction(found) or inspect.ismethod(found):
            yield from parameters(f"{name}.{member}", found)
        else:
            yield f"{name}.{member}"


def library():
    yield from parameters("run_job", run_job)
    for name in kmeans_dask.__all__:
        found = getattr(kmeans_dask, name)
        yield from members(name, found) if inspect.isclass(found) else parameters(name, found)
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        yield from (f"errors.{name} is a {base.__name__}" for base in kind.__mro__[1:-2])


def commands():
    for name, command in main.commands.items():
        yield f"kmeans-dask {name}"
        for place, parameter in enumerate(command.params):
            is_argument = isinstance(parameter, click.Argument)
            arguments_before = sum(isinstance(p, click.Argument) for p in command.params[:place])
            words = [*parameter.opts, *parameter.secondary_opts]
            for word in [f"argument {arguments_before}"] if is_argument else words:
                yield f"kmeans-dask {name} {word}{' required' * parameter.required}"
                for choice in getattr(parameter.type, "choices", ()):
                    yield f"kmeans-dask {name} {word} takes {choice}"


def words_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    else:
        for inner in typing.get_args(annotation):
            yield from words_in(inner)


def job_keys():
    for key, field, is_section in keys_of():
        name = f"job {'.'.join(key)}"
        if field.is_required():
            yield f"{name} required"
        else:
            yield name if is_section else f"{name} = {json.dumps(field.default)}"
        yield from (f"{name} takes {word}" for word in words_in(field.annotation))


def surface():
    return {*library(), *commands(), *job_keys()}
