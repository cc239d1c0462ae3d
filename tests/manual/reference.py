"""Prints docs/reference.md from the docstrings. `make docs` runs it."""

import inspect
import re

import kmeans_dask
from kmeans_pipeline import run_job
from surface import INTERNAL

INTRODUCTION = """\
# Reference: the Python API

Every name that `kmeans_dask` exports, and `kmeans_pipeline.run_job`, from their docstrings.
`make docs` writes this page.
[The library](library.md) says how they work together.
"""


def call_of(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`"


def methods_of(kind):
    """The public methods that this package defines for a class."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kmeans_dask")]
    hidden = INTERNAL if kind is kmeans_dask.Points else set()
    names = {name for base in ours for name in vars(base) if name[0] != "_"} - hidden
    found = {name: getattr(kind, name) for name in sorted(names) if not name.endswith("_")}
    return {
        name: method
        for name, method in found.items()
        if callable(method) and not name.endswith("_request")
    }


def without_entries_of_k_means(text):
    """Parameters and attributes that read exactly as those of `KMeans` are only named."""
    entry = r"(?m)^\w+ : .*\n(?:    .*\n)+"
    known = re.findall(entry, inspect.getdoc(kmeans_dask.KMeans))

    def shortened(run):
        names = (found.split()[0] for found in re.findall(entry, run[0]))
        return f"{', '.join(names)}\n    As in KMeans.\n"

    return re.sub(f"(?m)(?:^(?:{'|'.join(map(re.escape, known))})(?!    ))+", shortened, text)


def text_of(thing):
    """The sections of a numpydoc docstring keep their layout."""
    text = inspect.getdoc(thing) or ""
    if inspect.isclass(thing) and thing is not kmeans_dask.KMeans:
        text = without_entries_of_k_means(text)
    section = re.search(r"(?m)^[A-Z][\w ]+\n-{3,}$", text)
    return f"{text[: section.start()]}```text\n{text[section.start() :]}\n```" if section else text


def sections():
    yield INTRODUCTION
    described = {}
    for name in sorted(kmeans_dask.__all__, key=lambda name: (name != "KMeans", name)):
        thing = getattr(kmeans_dask, name)
        call = "" if name == "Points" else f"{call_of(name, thing)}\n\n"
        yield f"## {name}\n\n{call}{text_of(thing)}\n"
        own, shared = [], {}
        for member, method in methods_of(thing).items() if inspect.isclass(thing) else ():
            owner = described.setdefault(getattr(method, "__qualname__", member), name)
            if owner == name:
                own.append(f"{call_of(f'{name}.{member}', method)}\n\n{text_of(method)}\n")
            else:
                shared.setdefault(owner, []).append(f"`{member}`")
        own += [f"As in `{owner}`: {', '.join(members)}.\n" for owner, members in shared.items()]
        yield from own
    yield f"## run_job\n\n{call_of('run_job', run_job)}\n\n{text_of(run_job)}\n"


def reference():
    return "\n".join(sections())


if __name__ == "__main__":
    print(reference(), end="")
