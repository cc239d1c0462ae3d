"""The report's content. Each panel is a template, and `page.html` lists them."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kmeans_dask import Scene
from kmeans_dask.defaults import COLOURS
from pipeline.report import charts
from pipeline.report.charts import Array
from pipeline.runs.history import Run
from pipeline.runs.journal import Journal

#: What a reader can take in on one page. metrics.json has the rest.
_MOST_LISTED, _MOST_NUMBERED, _TRAITS = 40, 40, 3
#: In standard deviations. Less than this is the noise of the sample.
_LEAST_CONTRAST = 0.1
#: Coordinates are written out up to this many clusters and features.
_FEW_CLUSTERS, _FEW_FEATURES = 12, 4
#: A job that lists its centres can be long, and the page must stay small.
_MOST_JOB_CHARACTERS = 50_000


def write_report(
    run: Run,
    journal: Journal,
    metrics: dict[str, Any],
    model: Any,
    scene: Scene,
    overview: Array | None,
    was_fitted: bool,
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": charts.short, "count": "{:,}".format, "share": _share}
    k = metrics["n_clusters"]
    names = list(model.center_names_)
    listed = sorted(metrics["clusters"], key=lambda c: -c["size"] if k > _MOST_LISTED else 0)
    sizes = sorted((cluster["size"] for cluster in metrics["clusters"]), reverse=True)
    drifts = (metrics["drift"] or {}).get("clusters", [])
    page = environment.get_template("page.html").render(
        m=metrics,
        manifest=run.manifest,
        run_name=run.folder.name,
        job=run.folder.read("job.yaml").decode()[:_MOST_JOB_CHARACTERS],
        warnings=journal.warnings,
        timings=journal.timings,
        passed=all(check["passed"] for check in metrics["checks"]),
        was_fitted=was_fitted,
        scene=scene,
        charts=charts,
        colours=COLOURS,
        numbered=k <= _MOST_NUMBERED,
        names=names,
        coordinates=_coordinates(model, scene),
        clusters=[
            c | {"traits": _traits(scene, c["cluster"], names)} for c in listed[:_MOST_LISTED]
        ],
        ranked=[{"rank": rank + 1, "rows": size} for rank, size in enumerate(sizes)][
            :: k // 2000 + 1
        ],
        drifts=sorted(
            drifts, key=lambda c: -abs(c["share_change"] or 0) if k > _MOST_LISTED else 0
        )[:_MOST_LISTED],
        label_map=None if overview is None else charts.label_map(overview, k),
        map_colours=[f"#{bytes(colour).hex()}" for colour in charts.map_palette(min(k, 24))],
    )
    run.folder.write("report.html", page)


def _share(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return f"{value:{sign}.1%}" if abs(value) >= 0.01 or not value else f"{100 * value:{sign}.2g}%"


def _traits(scene: Scene, cluster: int, names: list[str]) -> list[dict[str, Any]]:
    contrasts = scene.contrasts[cluster]
    return [
        {"name": names[j][:80], "mean": scene.means[cluster, j], "contrast": contrasts[j]}
        for j in np.argsort(-np.abs(contrasts))[:_TRAITS]
        if abs(contrasts[j]) >= _LEAST_CONTRAST
    ]


def _coordinates(model: Any, scene: Scene) -> list[list[list[str]]]:
    """By frame, cluster and feature."""
    k, d = model.cluster_centers_.shape
    if k > _FEW_CLUSTERS or d > _FEW_FEATURES:
        return []
    path = {0: model.initial_centers_} | {e.iteration: e.centres for e in model.history_}
    return [[[charts.short(v, 5) for v in centre] for centre in path[i]] for i in scene.iterations]
