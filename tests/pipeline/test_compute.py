"""A job starts its own cluster, and leaves no worker behind however it ends.

The SSH tests start a real sshd on loopback. Slurm's run only where KMEANS_DASK_TEST_SLURM is set,
because they submit to whatever cluster `sbatch` finds.
"""

import contextlib
import getpass
import inspect
import os
import shutil
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from processes import Command, wait_for
from support import SECRET, blobs, cli, refusal, run, store, write_job

X, _ = blobs(40_000, spread=1)
SLOW = {"init": "random", "tol": 0, "max_iter": 300}


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    """The options with which asyncssh connects to it."""
    if not (program := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("sshd is not installed")
    folder = tmp_path_factory.mktemp("sshd")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'key.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/key.pub\nPasswordAuthentication no\nUsePAM yes\n"
    )
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    words = [program, "-Def", folder / "config"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        assert "listening" in server.stderr.readline()
        keys = {"client_keys": [f"{folder}/key"], "known_hosts": f"{folder}/known"}
        yield keys | {"port": port, "username": getpass.getuser(), "passphrase": SECRET}
        server.terminate()


@pytest.fixture(params=["ssh", "slurm"])
def cluster(request, tmp_path):
    """A job's `compute.cluster`. The command line of each of its processes holds `mark`."""
    mark = str(tmp_path / uuid.uuid4().hex)
    if request.param == "ssh":
        options = {"hosts": ["127.0.0.1"] * 2, "connect_options": request.getfixturevalue("sshd")}
        options["worker_options"] = {"nthreads": 1, "local_directory": mark}
        options["scheduler_options"] = {"scheduler_file": f"{mark}.json", "idle_timeout": 6}
    elif os.environ.get("KMEANS_DASK_TEST_SLURM"):
        options = {"cores": 1, "memory": "2GB", "local_directory": mark, "log_directory": mark}
        options |= {"shared_temp_directory": str(tmp_path), "interface": "lo"}
        options["job_script_prologue"] = [f"export TOKEN={SECRET}"]
    else:
        pytest.skip("KMEANS_DASK_TEST_SLURM is not set")
    return {"kind": request.param, "options": options}, mark


def processes_with(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process, *process.children(True)] * (mark in " ".join(process.cmdline()))
    return found


def have_ended(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


@pytest.mark.parametrize("ending", ["success", "failure", "SIGTERM", "SIGKILL"])
def test_no_worker_is_left(cluster, ending, tmp_path):
    section, mark = cluster
    path = store(tmp_path / "x.zarr", X, 5000)
    model = SLOW | {"max_iter": 300 if ending.startswith("SIG") else 20}
    job = write_job(tmp_path, path, 20, model=model, compute={"cluster": section})
    if ending == "failure":
        (path / "c" / "3" / "0").write_bytes(b"damaged")
    command = Command(job).until("Stage: load")
    started = processes_with(mark)
    assert len(started) >= 2
    if ending.startswith("SIG"):
        command.until("Iteration 2:").process.send_signal(getattr(signal, ending))
    done = command.end({"success": 0, "failure": 3, "SIGTERM": 143, "SIGKILL": -9}[ending])
    wait_for(lambda: have_ended(started), 40 if ending == "SIGKILL" else 15)
    if done:
        assert done.bytes == run(write_job(tmp_path, path, 20, name="threads", model=model)).bytes
        assert "Running on" not in cli("run", job).stderr
        assert SECRET not in cli("run", job, "--dry-run").output + command.log
        assert not any(
            SECRET.encode() in f.read_bytes() for f in done.folder.glob("*.*") if f.is_file()
        )
        assert section["kind"] in (done.folder / "job.yaml").read_text()


def test_mistakes_are_named_and_repeat_no_secret(tmp_path, monkeypatch):
    def refused(code=2, **compute):
        job = write_job(tmp_path, store(tmp_path / "x.zarr", X[:50]), compute=compute)
        message = refusal("run", job, code=code)
        assert SECRET not in message
        return message

    assert "'slurm', 'pbs'" in refused(cluster={"kind": "os.system"})
    assert "Remove compute.scheduler" in refused(cluster={"kind": "ssh"}, scheduler="local")
    assert "`hosts` must list" in refused(cluster={"kind": "ssh"})
    options = {"cores": 1, "memory": "1GB", "job_script_prologue": [f"export TOKEN={SECRET}"]}
    options |= {"shared_temp_directory": str(tmp_path), "interface": "lo"}
    assert "cpus" in refused(cluster={"kind": "slurm", "options": options | {"cpus": 2}})
    (tmp_path / "qsub").write_text("#!/bin/sh\necho 'Unknown queue' >&2; exit 1")
    (tmp_path / "qsub").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "Unknown queue" in refused(75, cluster={"kind": "pbs", "options": options})


def test_a_schedule_leaves_out_a_variable_that_may_be_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "123456")
    monkeypatch.setenv("K", "2")
    cluster = {"kind": "ssh", "options": {"connect_options": {"password": "${PASSWORD}"}}}
    job = write_job(
        tmp_path, "x.zarr", compute={"cluster": cluster}, schedule={"cron": "0 2 * * *"}
    )
    printed = cli("schedule", job, "--as", "cron", "--set", "model.n_clusters=${K}")
    assert "123456" not in printed.output and "PASSWORD may be a secret" in printed.stderr
    assert " K=2 " in printed.stdout
    typed = "--set", f"compute.cluster.options.connect_options.password={SECRET}"
    assert "may be a secret" in refusal("schedule", job, "--as", "cron", *typed, code=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kubernetes_gets_arguments_that_its_class_takes(tmp_path, monkeypatch):
    """No Kubernetes is at hand, so the real class only checks the arguments."""
    from dask_kubernetes.operator.kubecluster import kubecluster

    known, given = inspect.signature(kubecluster.KubeCluster).parameters, {}

    def refuse(**options):
        given.update(options)
        raise RuntimeError("no operator")

    monkeypatch.setattr(kubecluster, "KubeCluster", refuse)
    compute = {"cluster": {"kind": "kubernetes", "options": {"image": "ours"}}, "workers": 3}
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X[:100]), compute=compute)
    assert "no operator" in refusal("run", job, code=75)
    assert set(given) < set(known) and (given["n_workers"], given["image"]) == (3, "ours")
    assert given["create_mode"] is kubecluster.CreateMode.CREATE_ONLY
