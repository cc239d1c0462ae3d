"""clusters.csv: a line for each cluster, with its name, its size and its mean in each column."""

import csv
import io
import re
from typing import Any

from kmeans_dask.defaults import FORMULA

FILE = "clusters.csv"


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
