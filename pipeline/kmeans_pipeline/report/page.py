"""Writes a run's report.html and clusters.csv.

Each panel of the report is a Jinja template in templates/, and page.html lists them. Templates
escape every value, so text from the data or the job cannot become HTML.
"""

import csv
import io
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kmeans_dask import Scene, defaults
from kmeans_dask.model.state import STOP_REASONS
from kmeans_pipeline.report import charts
from kmeans_pipeline.runs.files import Journal
from kmeans_pipeline.runs.history import StoredRun

REPORT_FILE = "report.html"
#: The part of a report that says how the run ended. Escaped text cannot contain these comments.
_HEADLINE = re.compile(rb"<!--outcome-->.*?<!--/outcome-->", re.DOTALL)
#: The most characters of job.yaml to show. A job that lists its centres can be very long.
_MAX_JOB_CHARACTERS = 50_000
#: The size limits of the table of clusters. A reader cannot take in more columns, and a phone
#: cannot draw more rows in a second.
_MAX_COLUMNS, _MAX_ROWS = 40, 2000
#: Past this many unnamed columns, a picture of a cluster's mean is easier to read than numbers.
_FEW_UNNAMED_COLUMNS = 15
#: The bytes of the page's 5 MB that the table may use, and about what a row and a cell take.
_MAX_TABLE_BYTES, _ROW_BYTES, _CELL_BYTES = 1_400_000, 330, 60
#: A cell is pale, and then strong, from this many standard deviations off the mean of all rows.
_SHADE_THRESHOLDS = (0.5, 1.5)
#: The most clusters that a reader can follow in the drift table, or by their numbers in a plot.
_MAX_DRIFTS = _MAX_NUMBERED = 40
#: The centres' coordinates fit beside the iterations' plot up to this many clusters and features.
_FEW_CLUSTERS, _FEW_FEATURES = 12, 4
#: The most points in the curve of cluster sizes. More would only make the page larger.
_MAX_CURVE_POINTS = 2000


def write_report(
    run: StoredRun, journal: Journal, metrics: dict[str, Any], model: Any, scene: Scene, maps: Any
) -> None:
    """Write the full report.html of a run that has its results.

    `metrics` is the content of metrics.json. `maps` comes from `label_maps`, and is None unless the
    input is a raster.
    """
    k = metrics["n_clusters"]
    by_size = sorted(metrics["clusters"], key=lambda cluster: -cluster["size"])
    ranked = [{"rank": rank, "rows": cluster["size"]} for rank, cluster in enumerate(by_size, 1)]
    drifts = (metrics["drift"] or {}).get("clusters", [])
    column_indices = _most_distinctive_columns(metrics)
    pictures = {}
    if scene.means.shape[1] > (_MAX_COLUMNS if metrics["feature_names"] else _FEW_UNNAMED_COLUMNS):
        numbers = [cluster["cluster"] for cluster in by_size[:_MAX_ROWS]]
        pictures = dict(zip(numbers, charts.mean_pictures(scene.means[numbers]), strict=True))
    clusters = _clusters_that_fit(by_size, len(column_indices), pictures)
    page = _render(
        "page.html",
        **_common_values(run) | {"warnings": journal.warnings, "timings": journal.timings},
        m=metrics,
        was_fitted=metrics["n_iter"] > 0,
        why_stopped=STOP_REASONS.get(metrics["stop_reason"]),
        is_plain=getattr(model, "kernel_", None) == "linear",
        space=_describe_space(model),
        scene=scene,
        maps=maps,
        tree=charts.tree_levels(model, metrics["clusters"]),
        numbered=k <= _MAX_NUMBERED,
        names=list(model.center_names_),
        coordinates=_coordinates(model, scene),
        clusters=clusters,
        pictures=pictures,
        columns=[_TableColumn(j, metrics["columns"][j], clusters) for j in column_indices],
        ranked=ranked[:: k // _MAX_CURVE_POINTS + 1],
        drifts=sorted(drifts, key=lambda c: -(c["relative_move"] or 0))[:_MAX_DRIFTS],
    )
    run.folder.write(REPORT_FILE, page)


def update_headline(run: StoredRun, may_create: bool = False) -> None:
    """Rewrite the part of report.html that says how the run ended, from its manifest.json.

    If the run has no report, nothing is written, unless `may_create` asks for a short report
    without results.
    """
    if REPORT_FILE in run.folder.names():
        page = run.folder.read(REPORT_FILE)
        headline = _render("headline.html", manifest=run.manifest)
        run.folder.write(REPORT_FILE, _HEADLINE.sub(lambda _: headline, page, 1))
    elif may_create:
        run.folder.write(REPORT_FILE, _render("frame.html", **_common_values(run)))


def cluster_table(metrics: dict[str, Any]) -> str:
    """Return the text of clusters.csv: each cluster's name, size, means and any example rows."""

    def escape_formula(cell: Any) -> Any:
        is_text = isinstance(cell, str) and not re.match(defaults.NUMBER, cell)
        return f"'{cell}" if is_text and re.match(defaults.FORMULA, cell) else cell

    columns = [column["name"] for column in metrics.get("columns", ())]
    shown = [e for c in metrics["clusters"] for e in c.get("examples", ())][:1]
    n_shown = max(len(cluster.get("examples", ())) for cluster in metrics["clusters"])
    names = [f"example_{i + 1}_{name}" for i in range(n_shown) for name in ("id", *shown[0])]
    lines = [["label", "name", "rows", "share", *columns, *names]]
    for cluster in metrics["clusters"]:
        figures = [cluster["size"], cluster["share"], *(cluster.get("mean") or [""] * len(columns))]
        ids = cluster.get("nearest_ids", cluster["nearest_rows"])
        rows = zip(ids, cluster.get("examples", ()), strict=False)
        cells = [cell for row_id, example in rows for cell in (row_id, *example.values())]
        cells += [""] * (len(names) - len(cells))
        lines.append([cluster["cluster"], cluster.get("name", ""), *figures, *cells])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, line) for line in lines)
    return text.getvalue()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"short": charts.short, "percent": charts.percent, "apart": charts.apart}
_TEMPLATES.filters["count"] = "{:,}".format
_TEMPLATES.globals |= {"charts": charts, "colours": [f"#{bytes(c).hex()}" for c in charts.COLOURS]}


def _render(template: str, **values: Any) -> bytes:
    """Render a template as UTF-8. A path in a message that is not valid Unicode is escaped."""
    return _TEMPLATES.get_template(template).render(**values).encode(errors="backslashreplace")


def _common_values(run: StoredRun) -> dict[str, object]:
    """Return the template values that every report needs, even that of a run that failed early."""
    job = run.folder.read("job.yaml").decode() if "job.yaml" in run.folder.names() else ""
    return {
        "manifest": run.manifest,
        "run_name": run.folder.name,
        "job": job[:_MAX_JOB_CHARACTERS],
        "warnings": run.manifest.get("warnings", []),
        "timings": run.manifest.get("timings", {}),
    }


class _TableColumn:
    """One input column in the report's table of clusters, which formats and colours its cells."""

    def __init__(self, position: int, statistics: dict[str, Any], clusters: list[Any]) -> None:
        self.position = position  #: The column's index in each cluster's `mean` and `centre`.
        self.statistics = statistics  #: The column's entry under `columns` in metrics.json.
        means = [cluster["mean"] and cluster["mean"][position] for cluster in clusters]
        self.largest = max(abs(mean or 0) for mean in means)
        #: The significant digits that `largest` is shown with.
        self.digits = charts.digits_for(means, statistics["spread"])

    def number(self, value: float) -> str:
        """Return a value as text, with the same decimal places as the rest of the column."""
        if not 1e-4 <= self.largest < 1e15:
            return charts.short(value, self.digits)
        places = charts.decimals(self.largest, self.digits)
        rounded = round(value, places) + 0.0
        return f"{rounded:,.{places}f}" if self.largest >= 1e4 else f"{rounded:.{places}f}"

    def text(self, mean: float | None) -> str:
        """Return a mean as the text of a cell. The mean of a one-hot column is a percentage."""
        if mean is None:
            return "–"
        # A fraction of 0 is not exactly 0 after scaling and unscaling, so round it.
        is_fraction = self.statistics["is_share"]
        return charts.percent(round(mean, 9) + 0.0) if is_fraction else self.number(mean)

    def shade(self, mean: float) -> str:
        """Return the CSS class for how far a cluster's mean is from the mean of all rows.

        It is "up1", "up2", "down1" or "down2", where 2 is farther, or empty for a small difference.
        """
        z_score = (mean - self.statistics["mean"]) / (self.statistics["spread"] or np.inf)
        strength = int(np.searchsorted(_SHADE_THRESHOLDS, abs(z_score)))
        return f"{'up' if z_score > 0 else 'down'}{strength}" if strength else ""


def _most_distinctive_columns(metrics: dict[str, Any]) -> list[int]:
    """Return the indices of the columns to show: those where some cluster is most unlike the rest.

    Cluster sizes are ignored, so that the column that sets a small cluster apart is shown too.
    """
    columns = metrics.get("columns", [])
    if len(columns) <= _MAX_COLUMNS:
        return list(range(len(columns)))
    means = np.array([cluster["mean"] for cluster in metrics["clusters"] if cluster["mean"]])
    overall_means, stds = np.array([(c["mean"], c["spread"] or np.inf) for c in columns]).T
    z_scores = np.abs(means - overall_means).max(axis=0) / stds
    return sorted(np.argsort(-z_scores, kind="stable")[:_MAX_COLUMNS].tolist())


def _clusters_that_fit(by_size: list[Any], n_columns: int, pictures: dict[int, str]) -> list[Any]:
    """Return as many of the largest clusters as the table has room for, sorted by number.

    `n_columns` is the number of input columns in the report's table, whose size is limited.
    """
    largest, keys = by_size[:_MAX_ROWS], ("name", "nearest_ids", "examples", "commonest_label")
    texts = (str([c.get(key, "") for key in keys]) for c in largest)
    sizes = np.array([_ROW_BYTES + n_columns * _CELL_BYTES + 2 * len(text) for text in texts])
    sizes += [len(pictures.get(cluster["cluster"], "")) for cluster in largest]
    count = int(np.searchsorted(np.cumsum(sizes), _MAX_TABLE_BYTES))
    return sorted(largest[: max(count, 1)], key=lambda cluster: cluster["cluster"])


def _describe_space(model: Any) -> str:
    """Return words for the space in which the model measures distances, before any kernel."""
    transforms = ["preparation"] if model.prepare else []
    transforms += [f"{model.scale} scaling"] if model.scale != "none" else []
    rows = f"the rows after {' and '.join(transforms)}" if transforms else "the input's own units"
    metric = getattr(model, "metric", "euclidean")
    return rows if metric == "euclidean" else f"{rows}, by the {metric} distance"


def _coordinates(model: Any, scene: Scene) -> list[list[list[str]]]:
    """Return the centres as text, by iteration, cluster and feature. A large model gets none.

    The iterations are those that `scene` shows. Large means over 12 clusters or over 4 features.
    """
    k, d = model.cluster_centers_.shape
    if k > _FEW_CLUSTERS or d > _FEW_FEATURES:
        return []
    centres = {0: model.initial_centers_} | {e.iteration: e.centres for e in model.history_}
    digits = [charts.digits_for(x, x.std(), least=5) for x in model.cluster_centers_.T]
    return [[list(map(charts.short, c, digits)) for c in centres[i]] for i in scene.iterations]
