"""Real processes on loopback: commands, Dask schedulers and workers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from support import COMMAND, Run


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.02)
    return found


class Command:
    """`kmeans-dask run`, with its log at hand."""

    def __init__(self, *arguments, **options):
        words = [COMMAND, "run", *map(str, arguments), "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(words, **pipes, **options)

    def until(self, text):
        assert any(text in line for line in self.process.stderr), f"never logged {text!r}"
        return self

    def end(self, code=0):
        try:
            output, self.log = self.process.communicate(timeout=180)
        finally:
            self.process.kill()
        assert self.process.returncode == code, self.log
        assert "Traceback" not in self.log, self.log
        return Run(json.loads(output)) if code == 0 else None


class Cluster:
    """`dask scheduler` and `dask worker`. A worker has no nanny, so a killed one stays dead."""

    def __init__(self, folder, workers=2, protocol="tcp", env=None, threads=1):
        self.folder, self.env = Path(folder), os.environ | (env or {})
        self.options = ["--host", "127.0.0.1", "--protocol", protocol, "--no-dashboard"]
        self.options += ["--dashboard-address", "127.0.0.1:0"]
        notice = self.folder / f"scheduler-{time.monotonic_ns()}.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", notice)
        self.workers, self.threads = [], threads
        wait_for(lambda: notice.exists() and notice.read_text().endswith("}"))
        self.address = json.loads(notice.read_text())["address"]
        for _ in range(workers):
            self.add_worker()

    def _start(self, *arguments, env=None):
        words = [sys.executable, "-m", "dask", *map(str, arguments), *self.options]
        with (self.folder / "dask.log").open("a") as log:
            env = self.env | (env or {})
            return subprocess.Popen(words, cwd=self.folder, env=env, stdout=log, stderr=log)

    def add_worker(self, env=None, options=()):
        usual = ["--nthreads", self.threads, "--no-nanny", "--local-directory", self.folder]
        self.workers.append(self._start("worker", self.address, *usual, *options, env=env))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()
