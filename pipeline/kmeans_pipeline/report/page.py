"""The templates, which show every value as text.

The report's headline. It comes from the manifest, and is rewritten when that changes.

The page's table of clusters, as much of it as a page can hold.

clusters.csv: a line for each cluster, with its name, its size and its mean in each column.

The report's content. Each panel is a template, and `page.html` lists them.
"""

import csv
import functools
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from kmeans_dask import Scene
from kmeans_dask.defaults import FORMULA
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.report import charts
from kmeans_pipeline.report.charts import aligned, digits_for, levels_of, share, short
from kmeans_pipeline.runs.history import Run
from kmeans_pipeline.runs.journal import Journal

#: A job that lists its centres can be long, and the page must stay small.
MOST_JOB_CHARACTERS = 50_000


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": charts.short, "share": charts.share, "apart": charts.apart}
    environment.filters["count"] = "{:,}".format
    colours = [f"#{bytes(shade).hex()}" for shade in charts.SHADES]
    environment.globals |= {"charts": charts, "colours": colours}
    return environment


def render(template: str, **values: Any) -> bytes:
    """A path that is no Unicode may be in a message."""
    return _environment().get_template(template).render(**values).encode(errors="backslashreplace")


REPORT_FILE = "report.html"
#: Users' text is escaped, so it cannot hold these marks.
_HEADLINE = re.compile(rb"<!--outcome-->.*?<!--/outcome-->", re.DOTALL)


def restate_outcome(run: Run, may_create: bool = False) -> None:
    """With `may_create`, a run that ended before its report gets a page with the outcome alone."""
    if REPORT_FILE in run.folder.names():
        headline = render("headline.html", manifest=run.manifest)
        run.folder.write(
            REPORT_FILE, _HEADLINE.sub(lambda _: headline, run.folder.read(REPORT_FILE), 1)
        )
    elif may_create:
        run.folder.write(REPORT_FILE, render("frame.html", **record_of(run)))


def record_of(run: Run) -> dict[str, object]:
    """What every page shows."""
    job = run.folder.read("job.yaml").decode() if "job.yaml" in run.folder.names() else ""
    return {
        "manifest": run.manifest,
        "run_name": run.folder.name,
        "job": job[:MOST_JOB_CHARACTERS],
        "warnings": run.manifest.get("warnings", []),
        "timings": run.manifest.get("timings", {}),
    }


#: A reader takes in no more, and a phone draws no more in a second.
_MOST_COLUMNS, _MOST_ROWS = 40, 2000
#: The table's share of the page's 5 MB, and about what a row and a cell take of it.
_MOST_BYTES, _ROW_BYTES, _CELL_BYTES = 1_400_000, 330, 60
#: Cells are shaded at so many standard deviations from the mean of all rows.
_SHADED_FROM = (0.5, 1.5)
#: With a kernel, the clusters whose real row is shown.
_MOST_REPRESENTED = 100


class Cell(NamedTuple):
    text: str
    value: float | None  #: For sorting.
    shade: str = ""


class Listing(NamedTuple):
    columns: list[str]
    n_columns: int  #: Of which those are the ones in which clusters differ most.
    overall: list[Cell]
    clusters: list[dict[str, Any]]  #: As in metrics.json, with `cells`, and perhaps `row`.


def listing_of(metrics: dict[str, Any], has_kernel: bool) -> Listing:
    every = metrics.get("columns", [])
    places = _telling_columns(metrics["clusters"], every)
    clusters = _as_many_as_fit(metrics["clusters"], len(places))
    overall, cells, rows = [], [], []
    for j in places:
        column, means = every[j], [c["mean"] and c["mean"][j] for c in clusters]
        largest = max(abs(mean or 0) for mean in means)
        form = functools.partial(
            aligned, largest=largest, digits=digits_for(means, column["spread"])
        )
        overall.append(_cell(column["mean"], column, form))
        cells.append([_cell(mean, column, form) for mean in means])
        represented = clusters[: _MOST_REPRESENTED * has_kernel]
        rows.append([form(c["centre"][j]) for c in represented if c["centre"]])
    listed = [
        cluster | {"cells": [own[i] for own in cells], "row": [r[i] for r in rows if i < len(r)]}
        for i, cluster in enumerate(clusters)
    ]
    return Listing([every[j]["name"] for j in places], len(every), overall, listed)


def _telling_columns(clusters: list[dict[str, Any]], columns: list[dict[str, Any]]) -> list[int]:
    """By the largest contrast of any cluster, so that what marks a small one is shown."""
    if len(columns) <= _MOST_COLUMNS:
        return list(range(len(columns)))
    means = np.array([cluster["mean"] for cluster in clusters if cluster["mean"]])
    middles, spreads = np.array([(c["mean"], c["spread"] or np.inf) for c in columns]).T
    contrasts = np.abs(means - middles).max(axis=0) / spreads
    return sorted(np.argsort(-contrasts, kind="stable")[:_MOST_COLUMNS].tolist())


def _as_many_as_fit(clusters: list[dict[str, Any]], n_columns: int) -> list[dict[str, Any]]:
    """The largest, in the order of their numbers."""
    largest = sorted(clusters, key=lambda cluster: -cluster["size"])[:_MOST_ROWS]
    sizes = [_ROW_BYTES + n_columns * _CELL_BYTES + 2 * len(c.get("name", "")) for c in largest]
    count = int(np.searchsorted(np.cumsum(sizes), _MOST_BYTES))
    return sorted(largest[: max(count, 1)], key=lambda cluster: cluster["cluster"])


def _cell(mean: float | None, column: dict[str, Any], form: Callable[[float], str]) -> Cell:
    if mean is None:
        return Cell("–", None)
    contrast = (mean - column["mean"]) / (column["spread"] or np.inf)
    level = int(np.searchsorted(_SHADED_FROM, abs(contrast)))
    shade = f"{'up' if contrast > 0 else 'down'}{level}" if level else ""
    # A share that has been through the scaling and back is not exactly 0.
    text = share(round(mean, 9) + 0.0) if column["is_share"] else form(mean)
    return Cell(text, mean, shade)


CLUSTERS_FILE = "clusters.csv"


def cluster_table(metrics: dict[str, Any]) -> str:
    columns = [column["name"] for column in metrics.get("columns", ())]
    lines = [["label", "name", "rows", "share", *columns]]
    for cluster in metrics["clusters"]:
        figures = [cluster["size"], cluster["share"], *(cluster.get("mean") or [""] * len(columns))]
        lines.append([cluster["cluster"], cluster.get("name", ""), *figures])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_guarded, line) for line in lines)
    return text.getvalue()


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.search(FORMULA, cell) else cell


#: What a reader can take in. metrics.json has the rest.
_MOST_DRIFTS = _MOST_NUMBERED = 40
#: Coordinates are written out up to this many clusters and features.
_FEW_CLUSTERS, _FEW_FEATURES = 12, 4
#: Points of the curve of sizes.
_MOST_RANKS = 2000


def write_report(
    run: Run,
    journal: Journal,
    job: Job,
    metrics: dict[str, Any],
    model: Any,
    scene: Scene,
    maps: Any,
    was_cut_short: bool,
) -> None:
    """`maps` is from `label_maps`, for a raster."""
    k = metrics["n_clusters"]
    sizes = sorted((cluster["size"] for cluster in metrics["clusters"]), reverse=True)
    ranked = [{"rank": rank + 1, "rows": size} for rank, size in enumerate(sizes)]
    drifts = (metrics["drift"] or {}).get("clusters", [])
    page = render(
        "page.html",
        **record_of(run) | {"warnings": journal.warnings, "timings": journal.timings},
        m=metrics,
        was_fitted=not job.model.path,
        was_cut_short=was_cut_short,
        is_plain=getattr(model, "kernel_", None) == "linear",
        space=_space_of(model),
        scene=scene,
        maps=maps,
        tree=levels_of(model, metrics["clusters"]),
        numbered=k <= _MOST_NUMBERED,
        names=list(model.center_names_),
        coordinates=_coordinates(model, scene),
        listing=listing_of(metrics, has_kernel=scene.features is not None),
        ranked=ranked[:: k // _MOST_RANKS + 1],
        drifts=sorted(drifts, key=lambda c: -(c["relative_move"] or 0))[:_MOST_DRIFTS],
    )
    run.folder.write(REPORT_FILE, page)


def _space_of(model: Any) -> str:
    """Where distances are measured, before any kernel."""
    steps = ["preparation"] * bool(model.prepare) + [f"{model.scale} scaling"] * (
        model.scale != "none"
    )
    rows = f"the rows after {' and '.join(steps)}" if steps else "the input's own units"
    metric = getattr(model, "metric", "euclidean")
    return rows if metric == "euclidean" else f"{rows}, by the {metric} distance"


def _coordinates(model: Any, scene: Scene) -> list[list[list[str]]]:
    """By frame, cluster and feature."""
    k, d = model.cluster_centers_.shape
    if k > _FEW_CLUSTERS or d > _FEW_FEATURES:
        return []
    path = {0: model.initial_centers_} | {e.iteration: e.centres for e in model.history_}
    digits = [digits_for(own, own.std(), least=5) for own in model.cluster_centers_.T]
    return [[list(map(short, centre, digits)) for centre in path[i]] for i in scene.iterations]
