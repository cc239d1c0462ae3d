"""Reading jobs: precedence, forms that people save, and refusals."""

import json

import pytest

from kmeans_pipeline.config.loader import job_text, load_job
from support import EIGHT, cli, refusal, store

CLEAN = "name: données\ninput:\n  path: x.zarr\nmodel:\n  n_clusters: 3\n  tol: 1e-3\n"


def saved(folder, text, name="job.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN + "features:\n  # scale: standard\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(text, tmp_path):
    assert load_job([saved(tmp_path, text)]) == load_job([saved(tmp_path, CLEAN)])


def test_precedence_environment_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.setenv("K", "5")
    overlay = "model: {n_clusters: '${K}', n_init: 2}\noutput:\n  path: ${OUT:-here}\nseed: ${K}\n"
    files = [saved(tmp_path, CLEAN), saved(tmp_path / "other", overlay)]
    job = load_job(files, ["model.n_clusters=7"])
    assert (job.model.n_clusters, job.model.n_init, job.model.tol, job.seed) == (7, 2, 1e-3, 5)
    assert (job.input.path, job.output.path) == (f"{tmp_path}/x.zarr", f"{tmp_path}/other/here")
    assert load_job([saved(tmp_path / "other", job_text(job))]) == job


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "  max_itr: 5\n", "line 7: unknown key model.max_itr. Did you mean max_iter?"),
        (CLEAN + "  tol: 0\n", "line 7: duplicate key model.tol, first given on line 6"),
        (CLEAN + "  n_init: true\n", "line 7: model.n_init should be a valid integer"),
        (CLEAN.replace("1e-3", ".nan"), "line 6: model.tol should be a finite number"),
        (CLEAN.replace("  n_clusters: 3\n", ""), "model.n_clusters is required"),
        (CLEAN.replace("x.zarr", "${UNSET_ROOT}/x"), "line 3: the environment variable UNSET_ROOT"),
        (CLEAN.replace("x.zarr", "s3://me:hunter2@bucket/x"), "may hold a secret"),
        (CLEAN + "version: 2\n", "Upgrade kmeans-dask"),
        (CLEAN + "evaluate: {checks: {siluette: {min: 0}}}\n", "Did you mean silhouette?"),
        (CLEAN + "evaluate: {checks: {ari: {min: 0}}}\n", "evaluate.reference"),
        (CLEAN + "schedule: {cron: 0 25 * * *}\n", "from 0 to 23 at '25'"),
        (CLEAN + "schedule: {cron: '@daily', timezone: Mars}\n", "schedule.timezone"),
        (CLEAN + "  path: model.zarr\n", "brings its own settings"),
        (CLEAN + "#" * 2**20, "over 1 MiB"),
        (BOMB, "expand too far"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_job_is_refused_with_its_place(text, message, tmp_path):
    said = refusal("run", saved(tmp_path, text), code=2)
    assert message in said
    assert "hunter2" not in said
    assert not (tmp_path / "runs").exists()


def test_a_dry_run_prints_a_job_and_writes_nothing(tmp_path):
    store(tmp_path / "x.zarr", EIGHT)
    job = saved(tmp_path, CLEAN)
    printed = cli("run", job, "--dry-run").stdout
    assert "8 rows × 2 features" in printed
    assert "would run: there is no earlier success" in printed
    assert not (tmp_path / "runs").exists()
    assert load_job([saved(tmp_path, printed, "printed.yaml")]) == load_job([job])


def test_the_schema_is_json():
    assert json.loads(cli("schema").stdout)["required"] == ["input", "model"]
