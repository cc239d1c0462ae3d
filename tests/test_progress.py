"""Progress: its lines, and how they reach a terminal, a log and the user of `verbose`."""

import contextlib
import io
import os
import pty
import re
import subprocess
import sys
import threading
import time

import pytest
from distributed import Client

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    progress,
)
from kmeans_dask.progress import Display, Task, track, tracked, watch
from processes import Cluster, wait_for
from support import blobs, cli, run, store, write_job

X = blobs(600)[0]


@pytest.fixture
def tasks(monkeypatch):
    """The name, total and final count of each task that ends in this thread."""
    ended = []

    class Recording(list):
        def remove(self, task):
            ended.append((task.name, task.total, progress.counts().get(task.token, 0)))
            super().remove(task)

    token = progress._watched.set(Recording([Task("Working")]))
    yield ended
    progress._watched.reset(token)


@pytest.mark.parametrize(
    ("total", "done", "with_bar", "line"),
    [
        (None, 0, True, "Work, for 01:40"),
        (None, 50, True, "Work: 50 rows, 0.5 rows/s"),
        (8000, 2000, False, "Work: 25% of 8,000, 20 rows/s, 05:00 left"),
        (8000, 2000, True, "Work: [#####               ] 25% of 8,000, 20 rows/s, 05:00 left"),
        (8000, 9000, False, "Work: 100% of 8,000, 90 rows/s, 00:00 left"),
        (100, 1, False, "Work: 1% of 100, 0.0 rows/s, 2:45:00 left"),
    ],
)
def test_a_tasks_line(total, done, with_bar, line, monkeypatch):
    task = Task("Work", total, began=0.0)
    task.advance(done)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: 100.0}))
    assert task.describe(with_bar) == line


def test_a_long_task_keeps_its_count_among_many_short_ones():
    outer = Task("Outer")
    for _ in range(50):
        outer.advance()
        Task("Inner").advance()
    assert progress.counts()[outer.token] == 50
    assert len(progress.counts()) < 50


def test_a_watcher_gets_the_innermost_task_until_it_ends(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.001)
    lines, threads = [""], set(threading.enumerate())
    with watch(lines.append):
        wait_for(lambda: lines[-1].startswith("Working, for "))
        for _ in tracked("ab", "Outer", 2, "letters"):
            with track("Inner"):
                wait_for(lambda: lines[-1].startswith("Inner, for "))
            wait_for(lambda: lines[-1].startswith("Outer"))
    assert any(line.startswith("Outer: 50% of 2, ") for line in lines)
    assert set(threading.enumerate()) <= threads


def screen_of(text):
    """Return the lines that a terminal shows after this output."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


@pytest.mark.parametrize("module", ["io", "ipykernel.iostream"])
def test_a_notebook_updates_a_line_in_place_and_a_file_keeps_each(module):
    stream = type("Stream", (io.StringIO,), {"__module__": module})()
    display = Display(stream)
    with display.watching():
        display.show("A long line of progress")
        display.print("Stays")
        display.show("More")
    kept = ["A long line of progress", "Stays", "More"] if module == "io" else ["Stays"]
    assert screen_of(stream.getvalue()) == [*kept, ""]


def test_the_stages_of_a_job_count_all_their_work(tasks, tmp_path):
    rows = "".join(f"{x},{y}\n" for x, y in X[:, :2])
    (tmp_path / "table").mkdir()
    for name in "ab":
        (tmp_path / f"table/{name}.csv").write_text(f"x,y\n{rows}")
    sections = {"output": {"export": "parquet"}, "curate": {"duplicates": {"threshold": 0.1}}}
    run(write_job(tmp_path, "table", 20, features={"scale": "standard"}, **sections))
    assert {
        ("Listing", None, 2),
        ("Converting text", None, 1200),
        ("Searching for initial centres", None, 0),
        ("Scanning", 1200, 1200),
        ("Exporting", 1200, 1200),
    } <= set(tasks)
    names = {name for name, total, _ in tasks if total}
    assert {"Adding initial centres", "Removing initial centres", "Comparing"} <= names
    assert [task for task in tasks if task[1] not in (None, task[2])] == []


@pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans])
def test_the_search_for_initial_centres_counts_them(kind, tasks):
    kind(100, max_iter=1).fit(X)
    assert sum(done for name, _, done in tasks if name == "Adding initial centres") >= 99


@pytest.fixture
def slow_scan(monkeypatch):
    """Make the first scan wait at its end until some lines of progress were made of it."""
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    advance, describe, lines = Task.advance, Task.describe, []

    def waiting(task, count=1):
        advance(task, count)
        wait_for(lambda: task.name != "Scanning" or sum("Scanning: " in x for x in lines) > 5)

    monkeypatch.setattr(Task, "advance", waiting)
    monkeypatch.setattr(Task, "describe", lambda *a: lines.append(line := describe(*a)) or line)


SCAN_LINE = r"Scanning: 100% of 600, [\d,.]+ rows/s, 00:00 left"


def test_logs_get_lines_without_a_bar_and_quiet_gets_none(slow_scan, tmp_path):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X))
    said = cli("run", job).stderr
    [log] = tmp_path.glob("runs/job/2*/run.log")
    assert re.search(rf"(?m)^{SCAN_LINE}\.$", said)
    assert re.search(rf"(?m)Z INFO {SCAN_LINE}\.$", log.read_text())
    assert "\r" not in said
    assert cli("run", job, "--force", "--quiet").output == ""


@pytest.mark.parametrize(
    "kind", [KMeans, MiniBatchKMeans, HierarchicalKMeans, BalancedKMeans, KernelKMeans]
)
def test_verbose_shows_progress_and_iterations(kind, slow_scan, capsys):
    kind(5, max_iter=2, verbose=1).fit(X)
    said = capsys.readouterr().out
    assert re.search(SCAN_LINE, said)
    assert "Initialisation 1, iteration 1: inertia" in said
    kind(5, max_iter=2).fit(X)
    assert capsys.readouterr().out == ""


#: The command, with each count held back until the terminal has shown it.
ON_A_TERMINAL = """
import threading
from kmeans_dask import progress
from kmeans_pipeline.cli.main import main
advance, show, shown = progress.Task.advance, progress.Display.show, threading.Semaphore(0)
progress._SCREEN_SECONDS = 0.001
progress.Display.show = lambda self, line: (show(self, line), "100%" in line and shown.release())
progress.Task.advance = lambda task, n=1: (advance(task, n), task.total == n and shown.acquire())
main()
"""


@pytest.mark.parametrize("command", ["run", "ingest"])
def test_a_terminal_gets_a_bar_that_leaves_no_trace(command, tmp_path):
    (tmp_path / "x.csv").write_text("x,y\n1.5,2\n3.5,4\n")
    job = write_job(tmp_path, store(tmp_path / "x.zarr", X))
    arguments = [job] if command == "run" else ["x.csv", "y.zarr"]
    ours, theirs = pty.openpty()
    words, output = [sys.executable, "-c", ON_A_TERMINAL, command, *arguments], b""
    with subprocess.Popen(words, cwd=tmp_path, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # On Linux, that is how a terminal ends.
            while more := os.read(ours, 4096):
                output += more
    os.close(ours)
    assert process.returncode == 0, output
    assert re.search(r"\r[\w ]+: \[#{20}\] 100% of \d+, ", output.decode())
    screen = screen_of(output.decode())
    assert screen[-2].startswith("Results: " if command == "run" else "Wrote 2 rows")
    assert not re.search("#|Working|Stage:", "".join(screen))


def test_what_workers_have_done_of_a_scan_arrives_with_their_heartbeats(tmp_path, monkeypatch):
    """One chunk waits on its worker, until the client has shown the progress of the others."""
    import dask.array as da

    gate = tmp_path / "open"

    def read(block, block_id=None):
        while block_id[0] == 3 and not gate.exists():
            time.sleep(0.01)
        return block

    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    rows = da.from_array(blobs(2**20, 4)[0].astype("f4"), (2**18, 4)).map_blocks(read, dtype="f4")
    with (
        Cluster(tmp_path, workers=1, threads=2) as cluster,
        Client(cluster.address),
        watch(lambda line: re.match(r"Scanning: (25|50|75)%", line) and gate.touch()),
    ):
        KMeans.from_centers(X[:2]).score(rows)
    assert gate.exists()
