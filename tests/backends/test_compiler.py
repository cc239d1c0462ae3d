"""The cache of compiled code, and the process that helps to fill it."""

import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import psutil
import pytest
import scipy.sparse
from filelock import FileLock

from kmeans_dask.backends.cpu.compiler import FEATURES
from processes import wait_for
from support import COMMAND, blobs, documents, refusal, store, write_job

#: It prints how often it compiled one small function, and starts no helper.
ONE_FUNCTION = """
import numpy as np
from kmeans_dask.backends.cpu import compiler, rows
compiler.begin_compiling, compiler._Dispatcher._patience = int, {patience}
{before}
assert rows.all_usable(np.ones((2, 2))) and not rows.all_usable(np.full((2, 2), np.nan))
print(sum(rows._any_above.stats.cache_misses.values()))
"""


def start(program, cache, *arguments, **env):
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | env
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program, *arguments], env=env, **pipes)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0
    return output


def compilations(cache, patience=60, before="", **env):
    program = ONE_FUNCTION.format(patience=patience, before=before)
    return int(output_of(start(program, cache, **env)))


def test_compiled_code_needs_no_cache_and_survives_a_damaged_one(tmp_path):
    assert compilations(tmp_path) == 1
    [index] = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]
    # Permissions do not stop root, so the one place on offer lies under a plain file.
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert compilations(index / "cache", **nowhere) == 1


@pytest.mark.skipif("+avx2" not in FEATURES, reason="names x86 processors with AVX2")
def test_the_cache_serves_any_cpu_with_the_same_instructions_and_no_other(tmp_path):
    def on(name, features, **options):
        return compilations(tmp_path, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features, **options)

    assert on("haswell", "+avx,+avx2,+fma,+rtm") == 1
    assert on("znver2", "+sse4a,+fma,+avx,+avx2,-avx512f") == 0
    assert on("haswell", "+avx,-avx2,+fma") == 1

    # A process is killed after it wrote the index, which now names a file of other code.
    next(tmp_path.rglob("*.nbi")).unlink()
    on("generic", "", before="rows._any_above._cache._cache_file._save_data = lambda *_: None")
    assert on("generic", "") == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(("features", "registers"), [("", {"xmm"}), ("+avx,+avx2", {"xmm", "ymm"})])
def test_the_name_of_a_cpu_adds_no_instructions(features, registers, tmp_path):
    program = """
import numpy as np
from kmeans_dask.backends.cpu import compiler, rows
compiler.begin_compiling = int
arguments = []
function, rows._any_above = rows._any_above, lambda *given: arguments.extend(given)
rows.all_usable(np.ones(3))
function.compile(tuple(map(function.typeof_pyval, arguments)))
print(*function.inspect_asm().values())
"""
    cpu = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": features}
    assembly = output_of(start(program, tmp_path, **cpu))
    assert {name for name in ("xmm", "ymm", "zmm", "k1") if f"%{name}" in assembly} == registers


def test_two_processes_compile_a_function_once_between_them(tmp_path):
    program = ONE_FUNCTION.format(patience=60, before="print(flush=True); input()")
    both = [start(program, tmp_path) for _ in range(2)]
    assert all(process.stdout.readline() for process in both)
    for process in both:
        print(file=process.stdin, flush=True)
    assert sorted(int(output_of(process)) for process in both) == [0, 1]

    # A frozen process that holds the function's lock does not stop the others.
    [index] = tmp_path.rglob("*.nbi")
    index.unlink()
    with FileLock(index.with_name("_any_above.lock")):
        assert compilations(tmp_path, patience=0.1) == 1


@pytest.mark.skipif(os.cpu_count() == 1 or not psutil.LINUX, reason="needs two cores and Linux")
@pytest.mark.parametrize("is_killed", [False, True])
def test_no_compiler_process_outlives_its_parent(is_killed, tmp_path):
    program = """
from kmeans_dask.backends.cpu import backend, compiler
compiler._ROOM_FOR_HELPER = 0
print(backend.SEARCH_CACHE.cache_path, flush=True)
input()
compiler.begin_compiling()
print(flush=True)
input()
"""
    parent = start(program, tmp_path)
    folder = Path(parent.stdout.readline().strip())
    with FileLock(folder / "label_rows.lock"):  # So the helper cannot end by finishing its work.
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline()
        [helper] = psutil.Process(parent.pid).children()
        wait_for(lambda: any("llvmlite" in part.path for part in helper.memory_maps()))
        parent.kill() if is_killed else print(file=parent.stdin, flush=True)
        parent.wait(60)

        def has_ended():
            try:
                return helper.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        assert wait_for(has_ended, seconds=30 * is_killed)


#: It runs the jobs, and prints the functions that were not in the cache.
JOBS = """
import gc, sys
from kmeans_dask.backends.cpu import compiler
from kmeans_pipeline.cli.main import main
for job in sys.argv[1:]:
    main(["run", job, "--quiet"], standalone_mode=False)
for found in gc.get_objects():
    if type(found) is compiler._Dispatcher and found.signatures and compiler.cache_of(found):
        print(*(f"{found.py_func.__name__}{types}" for types in found.stats.cache_misses), end="")
"""


def test_after_warm_ordinary_jobs_compile_nothing(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    said = subprocess.check_output([COMMAND, "warm"], env=env, text=True)
    assert said.startswith(f"The compiled code is in {tmp_path / 'cache'}")

    narrow, wide = blobs(1500, 3)[0], blobs(2000, 130, k=50)[0]
    gaps = np.where(np.random.default_rng(0).random(narrow.shape) < 0.01, np.nan, narrow)
    inputs = {"narrow": narrow, "wide": wide, "gaps": gaps, "bytes": (narrow + 99).astype("u1")}
    inputs |= {f"{name}32": inputs[name].astype("f4") for name in ("narrow", "wide")}
    paths = {name: store(tmp_path / f"{name}.zarr", rows) for name, rows in inputs.items()}
    for dtype in ("f4", "f8"):
        paths[dtype] = tmp_path / f"{dtype}.npz"
        scipy.sparse.save_npz(paths[dtype], documents().astype(dtype))
    curate = {"duplicates": {"threshold": 0.01}, "sample": {"n_rows": 100}}
    curated = {"model": {"metric": "cosine"}, "curate": curate, "output": {"n_nearest": 2}}
    prepared = {"impute": "median", "log": [0], "scale": "robust", "pca": 2}
    cases = [
        *((name, 8, {}) for name in ("narrow", "narrow32", "bytes", "f4", "f8")),
        ("narrow32", "auto", {"output": {"report": True}}),
        ("gaps", 8, {"features": prepared}),
        ("narrow32", 3, {"features": {"nystroem": {"n_components": 60}}}),
        *(("narrow32", 8, {"model": {"algorithm": name}}) for name in ("minibatch", "balanced")),
        ("narrow32", 8, {"model": {"metric": "manhattan", "init": "k-means||"}}),
        ("narrow", 8, {"model": {"sample_size": 500, "init": "k-means++"}}),
        ("wide", 200, {}),
        ("wide32", 200, curated),
        ("wide32", 200, {"model": {"algorithm": "hierarchical", "branching": 15}}),
        ("f4", 4, curated | {"curate": {}}),
    ]
    jobs = [
        write_job(tmp_path, paths[name], k, f"job{i}", **sections)
        for i, (name, k, sections) in enumerate(cases)
    ]
    on_cpu = {"DASK_KMEANS_DASK__DEVICE": "cpu", "NUMBA_CPU_NAME": "generic"}
    on_cpu["NUMBA_CPU_FEATURES"] = ",".join(FEATURES)
    assert output_of(start(JOBS, tmp_path / "cache", *jobs, **on_cpu)) == ""
    assert len(list(tmp_path.glob("runs/*/latest.json"))) == len(jobs)


def test_warm_fails_if_no_folder_can_keep_the_code(monkeypatch):
    monkeypatch.setattr("kmeans_pipeline.warming.cache_folder", lambda: None)
    assert "NUMBA_CACHE_DIR" in refusal("warm", code=2)


@pytest.mark.parametrize("gone", [b"ckmeans_dask\nRenamedClass\n.", b"cremoved_module\nClass\n."])
def test_a_cache_that_names_a_class_of_an_earlier_release_is_replaced(gone, tmp_path):
    assert compilations(tmp_path) == 1
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(pickle.dumps(numba.__version__) + gone)
    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]
