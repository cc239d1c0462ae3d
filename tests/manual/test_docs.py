"""The manual is true: its snippets run, its links resolve, and its references match the code."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import kmeans_dask
from kmeans_pipeline.cli.main import main
from kmeans_pipeline.config.loader import keys_of
from kmeans_pipeline.config.schema import Checked
from reference import reference
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
SNIPPETS = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]


def text_of(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("page", SNIPPETS, ids=lambda page: page.stem)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    """One Python process takes them all. A YAML block names its file in its first line."""
    script = ["import pathlib, subprocess"]
    for excused, language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "sh", "yaml", "text")
        if excused and language == "python":
            compile(code, page, "exec")
        elif excused and language == "sh":
            subprocess.run(["sh", "-nc", code], check=True)
        elif language == "python":
            script.append(code)
        elif language == "sh":
            script.append(f"subprocess.run(['sh', '-ec', {code!r}], check=True)")
        elif language == "yaml":
            script.append(f"pathlib.Path({code.split()[1]!r}).write_text({code!r})")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    words = [sys.executable, "-c", "\n".join(script)]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


def test_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, anchor
    assert all(str(page.relative_to(ROOT)) in PAGES[0].read_text() for page in PAGES[1:])


def test_the_reference_matches_the_docstrings():
    assert text_of("reference.md") == reference(), "Run `make docs`."


def reference_rows():
    for key, field, is_section in keys_of():
        if not is_section:
            stated = not field.is_required() and field.default is not None and key != ("name",)
            shown = f"`{json.dumps(field.default)}`".replace('"', "") if stated else ""
            meaning = field.description.replace("|", r"\|")
            yield f"| `{'.'.join(key)}` | {shown} | {meaning} |"


def test_the_job_reference_matches_the_schema():
    table = text_of("jobs.md").partition("## Keys")[2]
    assert re.findall(r"(?m)^\| `.*", table) == list(reference_rows())


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("jobs.md", main.commands),
        ("batches.md", typing.get_args(Checked)),
        ("library.md", kmeans_dask.__all__),
    ],
)
def test_every_public_name_is_in_a_table(page, names):
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", text_of(page)))
    assert set(names) <= set(re.findall(r"`(\w+)", first_cells))


@pytest.mark.parametrize("name", kmeans_dask.__all__)
def test_a_public_name_documents_each_parameter_and_has_an_example(name):
    thing = getattr(kmeans_dask, name)
    text = inspect.getdoc(thing)
    assert ">>>" in text
    entries = " ".join(re.findall(r"(?m)^([\w*, ]+?)(?: : .*)?$", text))
    parameters = () if name == "Points" else inspect.signature(thing).parameters
    assert set(parameters) <= set(re.findall(r"\w+", entries))
