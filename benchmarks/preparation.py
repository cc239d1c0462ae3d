"""A long table with every step of preparation, under a memory limit, beside the same with none."""

import json
import tempfile
from pathlib import Path

import duckdb

from benchmarks.harness import COMMAND, print_header, print_row, run_sections, usage_of

_ROWS, _LIMIT_MB = 50_000_000, 2000
_NUMBERS = ["spend", "basket", "visits", "age", "since", "score"]
_EVERY_STEP = {
    "impute": "median",
    "log": ["spend", "basket"],
    "one_hot": ["region", "tier"],
    "column_weights": {"spend": 2},
    "pca": 8,
}
_TABLE = f"""
SELECT CASE WHEN random() > 0.05 THEN exp(range % 4 + 3 * random()) END AS spend,
    exp(4 * random()) AS basket,
    CASE WHEN random() > 0.1 THEN floor(10 * (range % 4) + 20 * random()) END AS visits,
    floor(18 + 60 * random()) AS age,
    CASE WHEN random() > 0.02 THEN 1.7e9 + 1e7 * random() END AS since,
    random() AS score,
    ['north', 'south', 'east', 'west', NULL][1 + floor(5 * random())::INT] AS region,
    ['gold', 'plain', 'plain'][1 + range % 3] AS tier
FROM range({_ROWS})
"""


def long_table() -> None:
    """Nothing spills and one iteration is made, so every pass shows as a read."""
    print_header(["Transforms", "Reads of the input", "Seconds", "Peak MB"])
    with tempfile.TemporaryDirectory() as folder:
        duckdb.execute("SET enable_progress_bar = false")
        duckdb.sql(_TABLE).to_parquet(f"{folder}/t.parquet")
        cases = {
            "None": {},
            "All, robust": _EVERY_STEP | {"scale": "robust"},
            "All, standard": _EVERY_STEP | {"scale": "standard"},
        }
        for name, features in cases.items():
            job = {
                "input": {"path": "t.parquet", "columns": _NUMBERS, "missing": "skip"},
                "features": features,
                "model": {"n_clusters": 8, "max_iter": 1, "previous": "none"},
                "compute": {"memory_limit": f"{_LIMIT_MB}MB", "spill": "none"},
            }
            Path(folder, "job.yaml").write_text(json.dumps(job))
            usage = usage_of(COMMAND, "run", f"{folder}/job.yaml", "--json", "--quiet")
            manifest = Path(json.loads(usage.output)["run_dir"], "manifest.json")
            reads = json.loads(manifest.read_text())["reads"]["input_reads"]
            print_row([name, reads, round(usage.seconds), round(usage.peak_mb)])
            if usage.peak_mb > _LIMIT_MB:
                raise SystemExit(f"{name} passed the limit of {_LIMIT_MB} MB.")


if __name__ == "__main__":
    run_sections(__doc__, long_table)
