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
    cluster = "compute={scheduler: local, workers: 2}"
    result = json.loads(call(command, "run", "job.yaml", "--json", "--set", cluster, **options))
    assert (result["status"], result["n_rows"]) == ("succeeded", 20_000)
    assert Path(result["run_dir"], "report.html").exists()
    code = "from kmeans_dask.backends.cpu import rows; import numpy; rows.all_usable(numpy.ones(1))"
    call(home / "bin/python", "-c", code, **options)
    assert list(packages.glob("kmeans_dask/backends/cpu/**/*.nbi"))
