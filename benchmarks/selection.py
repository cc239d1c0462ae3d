"""Whole jobs on part of a table, and on many tiles."""

import datetime
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import rasterio

from benchmarks.harness import COMMAND, Usage, print_header, print_row, run_sections, usage_of
from benchmarks.workloads import gaussians


def _job(folder: str, given: dict[str, Any], k: int, **sections: Any) -> Usage:
    job = {"input": given, "model": {"n_clusters": k, "previous": "none"}} | sections
    (path := Path(folder, "job.yaml")).write_text(json.dumps(job))
    return usage_of(COMMAND, "run", path, "--quiet", "--force", "--json")


def _table(rows: Any, **others: Any) -> Any:
    return pa.table({f"x{j}": np.ascontiguousarray(x) for j, x in enumerate(rows.T)} | others)


def window() -> None:
    """Seven of 1,000 daily partitions, beside a folder of those seven. Medians of five."""
    print_header(["Rows a day", "With `where`, seconds", "The seven alone", "Ratio"])
    for n_rows in (1000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            for age in range(1000):
                day = f"day={datetime.date(2027, 1, 31) - datetime.timedelta(age)}"
                (own := Path(folder, "all", day)).mkdir(parents=True)
                pq.write_table(_table(gaussians(n_rows, 10, 8, 3.0, age)), own / "part.parquet")
                if age < 7:
                    shutil.copytree(own, Path(folder, "seven", day))
            chosen = {"path": "all", "where": "day > $date - INTERVAL 7 DAY"}
            pairs = [
                (_job(folder, chosen, 8, date="2027-01-31"), _job(folder, {"path": "seven"}, 8))
                for _ in range(5)
            ]
        ours, alone = (
            statistics.median(u.seconds for u in side) for side in zip(*pairs, strict=True)
        )
        print_row([f"{n_rows:,}", ours, alone, ours / alone])


def half() -> None:
    """5 GB under a limit of 1 GB. The condition keeps a random half of each row group."""
    print_header(["39,062,480 × 32", "Seconds", "Peak MB"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        rows = gaussians(976_562, 32, 128, 1.0)
        for part in range(40):
            rng = np.random.default_rng(part)
            noisy = rows + rng.standard_normal(rows.shape, np.float32) / 10
            table = _table(noisy, cancelled=rng.random(len(rows)) < 0.5)
            pq.write_table(table, f"{folder}/in/{part}.parquet")
        for name, keys in (("All rows", {}), ("`not cancelled`", {"where": "not cancelled"})):
            usage = _job(folder, {"path": "in"} | keys, 40, compute={"memory_limit": "1GB"})
            print_row([name, usage.seconds, round(usage.peak_mb)])


def tiles() -> None:
    """400 tiles of 512 × 512 cells and six bands, on two workers under a limit of 1 GB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        cells = gaussians(512 * 512, 6, 12, 3.0).T.reshape(6, 512, 512)
        for number in range(400):
            noise = np.random.default_rng(number).normal(0, 20, cells.shape)
            corner = 512 * (number % 20), 512 * (number // 20)
            transform = rasterio.Affine(10, 0, 5e5, 0, -10, 5e6) @ rasterio.Affine.translation(
                *corner
            )
            grid = {"crs": f"EPSG:{32632 + number % 2}", "transform": transform}
            layout = {"width": 512, "height": 512, "count": 6, "dtype": "uint16", "tiled": True}
            with rasterio.open(f"{folder}/in/{number}.tif", "w", **grid, **layout) as file:
                file.write((5000 + 200 * cells + noise).astype(np.uint16))
        compute = {"scheduler": "local", "workers": 2, "memory_limit": "1GB"}
        usage = _job(folder, {"path": "in"}, 12, compute=compute, output={"export": "geotiff"})
        exported, n_alike = Path(json.loads(usage.output)["run_dir"], "labels.tif"), 0
        for path in Path(folder, "in").iterdir():
            with rasterio.open(path) as tile, rasterio.open(exported / path.name) as labels:
                grids = ((file.crs, file.transform, file.shape) for file in (tile, labels))
                n_alike += next(grids) == next(grids) and labels.read(1).max() < 12
    print_header(["Tiles", "Seconds", "Peak MB of a process", "Label files on their tile's grid"])
    print_row([400, usage.seconds, round(usage.peak_mb), n_alike])


if __name__ == "__main__":
    run_sections(__doc__, window, half, tiles)
