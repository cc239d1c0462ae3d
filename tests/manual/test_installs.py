"""The built package, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from support import ROOT


def test_a_wheel_runs_in_a_folder_with_its_own_pipeline_module(tmp_path):
    def call(*words, **options):
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, **options).stdout

    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
    venv.create(home := tmp_path / "env")
    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    call(*pip, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Dependencies are borrowed. A path added this way does not bring the editable install along.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (work := tmp_path / "my work").mkdir()
    (work / "pipeline.py").write_text("raise SystemExit('the wrong pipeline')")

    command = home / "bin/kmeans-dask"
    options = {"cwd": work, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    call(command, "generate", "blobs", "x.zarr", "--rows", "20000", **options)
    (work / "job.yaml").write_bytes(call(command, "init", "x.zarr", **options))
    # The two workers find no compiled code, and compile it together.
    cluster = "compute={scheduler: local, workers: 2}"
    result = json.loads(call(command, "run", "job.yaml", "--json", "--set", cluster, **options))
    assert (result["status"], result["n_rows"]) == ("succeeded", 20_000)
    assert Path(result["run_dir"], "report.html").exists()
    assert list(packages.glob("kmeans_dask/backends/cpu/**/*.nbi"))


def test_compiled_code_needs_no_cache_and_survives_a_damaged_one(tmp_path):
    code = (
        "import numpy as np; from kmeans_dask.backends.cpu.rows import all_usable\n"
        "assert all_usable(np.ones((2, 2))) and not all_usable(np.full((2, 2), np.nan))"
    )

    def compile_with(**env):
        subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)

    compile_with(NUMBA_CACHE_DIR=str(tmp_path))
    indices = list(tmp_path.rglob("*.nbi"))
    assert indices
    for index in indices:
        index.write_bytes(b"")
    compile_with(NUMBA_CACHE_DIR=str(tmp_path))
    assert all(index.stat().st_size for index in indices)
    # Permissions do not stop root, so the one place on offer lies under a plain file.
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    compile_with(NUMBA_CACHE_DIR=f"{indices[0]}/cache", **nowhere)
