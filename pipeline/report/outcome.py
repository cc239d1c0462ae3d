"""The report's headline. It comes from the manifest, and is rewritten when that changes."""

import re

from pipeline.report.rendering import MOST_JOB_CHARACTERS, render
from pipeline.runs.history import Run

FILE = "report.html"
#: Users' text is escaped, so it cannot hold these marks.
_HEADLINE = re.compile(rb"<!--outcome-->.*?<!--/outcome-->", re.DOTALL)


def restate_outcome(run: Run, may_create: bool = False) -> None:
    """With `may_create`, a run that ended before its report gets a page with the outcome alone."""
    if FILE in run.folder.names():
        headline = render("headline.html", manifest=run.manifest)
        run.folder.write(FILE, _HEADLINE.sub(lambda _: headline, run.folder.read(FILE), 1))
    elif may_create:
        run.folder.write(FILE, render("frame.html", **record_of(run)))


def record_of(run: Run) -> dict[str, object]:
    """What every page shows."""
    job = run.folder.read("job.yaml").decode() if "job.yaml" in run.folder.names() else ""
    return {
        "manifest": run.manifest,
        "run_name": run.folder.name,
        "job": job[:MOST_JOB_CHARACTERS],
        "warnings": run.manifest.get("warnings", []),
        "timings": run.manifest.get("timings", {}),
    }
