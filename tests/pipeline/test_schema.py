"""Every key of a job changes something. Where it cannot, the run says so."""

import json
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import xarray as xr
from click.testing import CliRunner
from deltalake import write_deltalake

from file_samples import raster
from kmeans_dask import KMeans
from kmeans_pipeline.cli.main import main
from kmeans_pipeline.config.loader import keys_of
from support import run, store

X = np.random.default_rng(0).random((120, 3)) * [1, 2, 3]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    store(folder / "x.zarr", X)
    store(folder / "gap.zarr", np.vstack([X, [[0, np.nan, 0]]]))
    (store(folder / "absent.zarr", X, 40) / "c/1/0").unlink()
    members = {"a": (("row", "band"), X), "b": (("row", "band"), X**2)}
    members |= {"w": ("row", X[:, 0]), "n": ("row", np.arange(120) % 3)}
    xr.Dataset(members).to_zarr(folder / "group.zarr", consolidated=False)
    (folder / "plain.csv").write_text("a,b\n1,2\n3,5\n8,9\n9,7\n6,1\n2,2\n")
    (folder / "marks.csv").write_text("a;b\n1,500;2\n3,250;5\n8,125;9\n9,750;7\n")
    (folder / "colons.csv").write_text("a:b\n1:2\n3:5\n8:9\n")
    (folder / "latin.csv").write_bytes("é,b\n1,2\n3,5\n8,9\n".encode("latin-1"))
    (folder / "odd.csv").write_text("a,b,c\n1,2,=x\n3,?,y\n8,9,z\n9,7,z\n6,1,y\n")
    for rows in (X[:60], X[60:]):
        write_deltalake(folder / "t.delta", pa.table({"a": rows[:, 0]}), mode="append")
    for name in ("a", "b"):
        (folder / "scenes").mkdir(exist_ok=True)
        raster(folder / "scenes" / f"{name}.tif", X.T[:1].reshape(1, 10, 12) ** ord(name))
    store(folder / "few.zarr", X[:5])
    KMeans.from_centers(X[:3]).save(folder / "model.zarr")
    return folder


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def results(job):
    """Not the model or the job file, which would differ by repeating the key."""
    code = command("run", job).exit_code
    runs = sorted(job.parent.glob("*/*/2*"))
    files = [(run.parts[-3:-1], sorted(file.name for file in run.iterdir())) for run in runs]
    texts = [file.read_text() for run in runs for file in run.glob("metrics.json")]
    return (
        code,
        files,
        texts,
        [f.is_dir() or f.read_text() for run in runs for f in run.glob("*.csv")],
    )


def two_nights(job):
    command("run", job)
    command("run", job, "--force")
    return len(list(job.parent.glob("*/*/2*")))


def input_fingerprint(job):
    return run(job).read("manifest.json")["fingerprints"]["input"]


def plan(job):
    return {
        k: v
        for k, v in json.loads(command("run", job, "--dry-run", "--json").stdout).items()
        if k != "job"
    }


def complaint(job):
    return command("run", job).stderr.partition("Error: ")[2]


def timer(job):
    return command("schedule", job, "--as", "cron").stdout.replace(str(job.parent), "")


def wait(job):
    """For a scheduler at a port of ours, on which nothing listens."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        said = command("run", job, "--set", f"compute.scheduler={address}").stderr
    return said.partition("within")[2].split()[0]


class Case(NamedTuple):
    value: Any
    beside: dict[str, Any] | None = None  #: Other keys, under which this one has a use.
    look: Callable[..., Any] = results


GROUP = {"input.path": "group.zarr", "input.array": "a"}
KERNEL = {"features.nystroem.kernel": "polynomial", "features.nystroem.n_components": 12}
TREE = {"model.algorithm": "hierarchical", "model.init": "auto", "model.n_clusters": 30}
CRON = {"schedule.cron": "0 2 * * *"}
TABLE = {"input.path": "plain.csv", "output.export": "csv"}
NEAR = TABLE | {"curate.duplicates.threshold": 3}
EXCLUDE = {"curate.exclude.near": "few.zarr", "curate.exclude.threshold": 0}
#: A new key fails the test until it is here.
CASES = {
    "version": Case(2),
    "name": Case("other"),
    "seed": Case(1),
    "input.path": Case("plain.csv"),
    "date": Case("2027-01-03", TABLE | {"input.where": "a >= day($date)", "date": "2027-01-01"}),
    "input.where": Case("a > 1", TABLE),
    "input.select": Case({"y": [None, 4_099_900]}, {"input.path": "scenes/a.tif"}),
    "input.files_are": Case("dates", {"input.path": "scenes/*.tif"}),
    "curate.duplicates.keep.max": Case("a", NEAR),
    "curate.duplicates.keep.min": Case("b", NEAR),
    "curate.duplicates.n_probe": Case(3, {"curate.duplicates.threshold": 0.5}),
    "curate.exclude.near": Case("x.zarr", EXCLUDE),
    "curate.exclude.threshold": Case(0.5, EXCLUDE),
    "curate.export": Case(True, NEAR),
    "output.examples": Case(["a"], TABLE),
    "compute.cluster.kind": Case("sge", {"compute.cluster.kind": "ssh"}, complaint),
    "compute.cluster.options": Case(
        {"hosts": ["127.0.0.1"] * 2, "x": 1}, {"compute.cluster.kind": "ssh"}, complaint
    ),
    "input.array": Case("b", GROUP),
    "input.feature_dim": Case(0),
    "input.format": Case("zarr", {"input.path": "plain.csv"}),
    "input.nodata": Case(9, {"input.path": "plain.csv"}),
    "output.carry": Case(["n"], GROUP | {"output.export": "csv"}),
    "output.partition_by_cluster": Case(True, {"output.export": "csv"}),
    "features.impute": Case("mean", {"input.path": "gap.zarr"}),
    "output.incremental": Case(True),
    "output.metrics_file": Case(
        "job.prom", look=lambda job: results(job) and [*job.parent.glob("*.prom")]
    ),
    "curate.sample.export": Case(True, {"curate.sample.n_rows": 9}),
    "features.log": Case([0]),
    "features.one_hot": Case(["a"], {"input.path": "plain.csv"}),
    "features.column_weights": Case({"a": 9}, {"input.path": "plain.csv"}),
    "features.pca": Case(1),
    "input.columns": Case(["a"], {"input.path": "plain.csv"}),
    "input.id_column": Case("n", GROUP | {"output.export": "csv"}),
    "input.weights": Case("w", GROUP),
    "input.missing": Case("skip", {"input.path": "gap.zarr"}),
    "input.absent_chunks": Case("fill", {"input.path": "absent.zarr"}),
    "input.version": Case(0, {"input.path": "t.delta"}),
    "input.null_values": Case(["?"], {"input.path": "odd.csv", "input.missing": "skip"}),
    "output.escape_formulas": Case(
        False,
        {
            "input.path": "odd.csv",
            "input.columns": ["a"],
            "output.export": "csv",
            "output.carry": ["c"],
        },
    ),
    "input.chunk_rows": Case(7, look=plan),
    "input.fingerprint": Case("content", look=input_fingerprint),
    "input.separator": Case(":", {"input.path": "colons.csv"}),
    "input.decimal": Case(",", {"input.path": "marks.csv"}),
    "input.thousands": Case(",", {"input.path": "marks.csv"}),
    "input.encoding": Case("latin-1", {"input.path": "latin.csv"}),
    "input.skip_rows": Case(2, {"input.path": "plain.csv"}),
    "input.header": Case(False, {"input.path": "plain.csv"}),
    "input.units_rows": Case(1, {"input.path": "plain.csv"}),
    "features.scale": Case("standard"),
    "features.nystroem.kernel": Case("rbf", KERNEL),
    "features.nystroem.n_components": Case(6, KERNEL),
    "features.nystroem.gamma": Case(0.5, KERNEL),
    "features.nystroem.degree": Case(2, KERNEL),
    "features.nystroem.coef0": Case(5, KERNEL),
    "features.nystroem.landmarks": Case("kmeans", KERNEL),
    "model.n_clusters": Case(4),
    "model.algorithm": Case("minibatch", {"model.batch_size": 16}),
    "model.metric": Case("manhattan"),
    "model.init": Case("k-means++"),
    "model.n_init": Case(8, {"model.n_clusters": 9}),
    "model.max_iter": Case(1),
    "model.tol": Case(1000),
    "model.min_improvement": Case(0.9),
    "model.sample_size": Case(30),
    "model.batch_size": Case(16, {"model.algorithm": "minibatch"}),
    "model.branching": Case(2, TREE | {"model.n_probe": 1}),
    "model.n_probe": Case(1, TREE),
    "model.size_min": Case(10, {"model.algorithm": "balanced"}),
    "model.size_max": Case(60, {"model.algorithm": "balanced"}),
    "curate.duplicates.threshold": Case(0.3, {"curate.duplicates.threshold": 0.1}),
    "curate.sample.n_rows": Case(9, {"curate.sample.n_rows": 6}),
    "output.n_nearest": Case(2, {"output.export": "csv"}),
    "model.previous": Case("model.zarr"),
    "model.path": Case("model.zarr", {"model.n_clusters": None, "model.init": "auto"}),
    "evaluate.reference": Case("n", GROUP),
    "evaluate.checks": Case({"inertia": {"max": 0}}),
    "output.path": Case("elsewhere"),
    "output.report": Case(True),
    "output.export": Case("parquet"),
    "output.keep_last": Case(1, look=two_nights),
    "compute.scheduler": Case(
        "local",
        {"compute.workers": 100_000},
        lambda job: "local workers" in command("run", job).stderr,
    ),
    "compute.workers": Case(5, {"compute.workers": 1}, plan),
    "compute.memory_limit": Case("1MB"),
    "compute.spill": Case("none", {"compute.memory_limit": "350MB"}, plan),
    "compute.spill_limit": Case("1kB", {"compute.memory_limit": "350MB"}, plan),
    "compute.timeout": Case(0.2, {"compute.timeout": 0.1}, wait),
    "schedule.cron": Case("0 3 * * *", CRON, timer),
    "schedule.timezone": Case("Asia/Tokyo", CRON, timer),
}


def job_with(keys, inputs, folder):
    usual = {"input.path": "x.zarr", "model.n_clusters": 3, "model.init": "random"}
    job = {"output": {"report": False}}
    for key, value in (usual | keys).items():
        *sections, name = key.split(".")
        place = job
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = (
            str(inputs / value)
            if str(value).endswith((".zarr", ".csv", ".delta", ".tif"))
            else value
        )
    folder.mkdir()
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


@pytest.mark.parametrize(
    "key", [".".join(key) for key, _, is_section in keys_of() if not is_section]
)
def test_every_key_changes_something(key, inputs, tmp_path):
    value, beside, look = CASES[key]
    without = look(job_with(beside or {}, inputs, tmp_path / "without"))
    assert look(job_with((beside or {}) | {key: value}, inputs, tmp_path / "with")) != without


@pytest.mark.parametrize("look", [results, two_nights, input_fingerprint, plan, timer])
def test_the_same_job_looks_the_same_twice(look, inputs, tmp_path):
    assert look(job_with(CRON, inputs, tmp_path / "a")) == look(
        job_with(CRON, inputs, tmp_path / "b")
    )


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"model.batch_size": 16}, "batch_size"),
        ({"compute.spill": "none", "compute.spill_limit": "1GB"}, "spill_limit"),
        ({"model.init": X[:3].tolist(), "model.n_init": 2}, "n_init"),
        ({"model.init": "previous", "model.previous": "none"}, "init: previous"),
        ({"input.path": "plain.csv", "input.absent_chunks": "fill"}, "absent_chunks"),
        (
            {"features.nystroem": {"kernel": "rbf", "degree": 2}, "model.n_clusters": [2, 3]},
            "degree",
        ),
        ({"features.nystroem": {"landmarks": X[:20].tolist(), "n_components": 9}}, "n_components"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_have_an_effect_runs_with_a_warning(keys, name, inputs, tmp_path):
    done = run(job_with(keys, inputs, tmp_path / "job"))
    [warning] = [text for text in done.read("manifest.json")["warnings"] if "no effect" in text]
    assert name in warning
