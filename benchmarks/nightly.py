"""A year's job on its hundred-and-first day, with `output.incremental` and without."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import COMMAND, print_header, print_row, run_sections, usage_of
from kmeans_dask import KMeans

_DAYS = 100
#: The files' ending, a day's rows, their columns, and the clusters.
_CASES = [("parquet", 100_000, 128, 256), ("parquet", 500_000, 8, 8), ("csv", 100_000, 32, 32)]


def _day(day: int, n_rows: int, width: int, k: int) -> pd.DataFrame:
    centres, rng = np.random.default_rng(0).normal(0, 3, (k, width)), np.random.default_rng(day)
    rows = centres[rng.integers(k, size=n_rows)] + rng.standard_normal((n_rows, width), "f4")
    return pd.DataFrame(rows.round(3).astype("f4")).add_prefix("x")


def _write(path: Path, day: int, n_rows: int, width: int, k: int) -> None:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    table = pa.table(_day(day, n_rows, width, k).assign(id=day * n_rows + np.arange(n_rows)))
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pyarrow.parquet.write_table(table, path, use_dictionary=False)


def _run(folder: str, export: str, incremental: bool) -> tuple[float, dict]:
    job = {
        "name": f"{export}-{incremental}",
        "input": {"path": "days"} | ({} if export == "none" else {"id_column": "id"}),
        "model": {"path": "model.zarr"},
        "output": {"incremental": incremental, "export": export},
    }
    Path(folder, "job.yaml").write_text(json.dumps(job))
    usage = usage_of(COMMAND, "run", f"{folder}/job.yaml", "--json", "--quiet")
    metrics = Path(json.loads(usage.output)["run_dir"], "metrics.json")
    return usage.seconds, json.loads(metrics.read_text())


def _compare(folder: str, export: str) -> list[float]:
    seconds, ours = _run(folder, export, incremental=True)
    full_seconds, full = _run(folder, export, incremental=False)
    if (ours["inertia"], ours["clusters"]) != (full["inertia"], full["clusters"]):
        raise SystemExit("The two runs differ.")
    error = abs(ours["scores"]["davies_bouldin"] / full["scores"]["davies_bouldin"] - 1)
    return [full_seconds, seconds, seconds / full_seconds, error]


def next_day() -> None:
    print_header(
        ["A day", "Export", "Full, s", "Incremental, s", "Ratio", "Davies-Bouldin's error"]
    )
    for ending, *shape in _CASES:
        exports = ("none", "parquet") if ending == "parquet" else ("none",)
        with tempfile.TemporaryDirectory() as folder:
            (days := Path(folder, "days")).mkdir()
            KMeans(shape[2]).fit(_day(0, *shape)).save(f"{folder}/model.zarr")
            for day in range(_DAYS):
                _write(days / f"{day}.{ending}", day, *shape)
            for export in exports:
                _run(folder, export, incremental=True)
            _write(days / f"{_DAYS}.{ending}", _DAYS, *shape)
            name = f"{ending}, {shape[0]:,} × {shape[1]}, k = {shape[2]}"
            for export in exports:
                print_row([name, export, *_compare(folder, export)])


if __name__ == "__main__":
    run_sections(__doc__, next_day)
