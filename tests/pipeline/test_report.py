"""The report, in a real browser."""

import base64
import io
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

from kmeans_pipeline.report.charts import apart
from processes import Command
from support import EIGHT, blobs, cli, column, run, store, write_job

REPORT = {"report": True}
PHONE, DESKTOP = 375, 1280
#: Elements whose content is hidden, and which a reader cannot scroll.
CUT_OFF = """() => [...document.querySelectorAll("main *")].filter((e) => {
  const box = e.getBoundingClientRect(), frame = e.closest("figure > svg")?.getBoundingClientRect();
  if (e.tagName === "text") return box.left < frame.left - 1 || box.right > frame.right + 1;
  if (e.matches("th, td, button, pre")) return e.scrollWidth > e.clientWidth + 1;
  return !e.closest(".scroll, svg") && box.right > innerWidth;
}).map((e) => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)


@pytest.fixture
def pages(browser):
    """A run's report at each width. It asks for nothing else, and raises and cuts off nothing."""

    def at_each_width(folder):
        for width in (PHONE, DESKTOP):
            report, trouble, requests = (folder / "report.html").as_uri(), [], []
            page = browser.new_page(viewport={"width": width, "height": 700})
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda happening, seen=trouble: seen.append(happening))
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.goto(report)
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert (page.evaluate(CUT_OFF), trouble, requests) == ([], [], [report])
            page.close()

    return at_each_width


def cells(page, place):
    return page.locator(f"#clusters tbody tr:visible td:nth-child({place})").all_inner_texts()


def test_the_iterations_can_be_followed_and_names_are_text(pages, tmp_path):
    name = "<script>alert(1)</script>" + "a_very_long_name" * 6
    np.savetxt(tmp_path / "t.csv", EIGHT, delimiter=",", header=f"{name},y", comments="")
    job = write_job(tmp_path, "t.csv", 3, model={"init": [[2, 10], [5, 8], [2, 5]]}, output=REPORT)
    run(job)

    def state(page):
        colours = "rows => rows.map(row => row.getAttribute('class'))"
        return (
            page.locator("#coordinates td").all_inner_texts(),
            page.locator("#iterations .rows use").evaluate_all(colours),
            page.locator("#iterations .centre").nth(1).get_attribute("transform"),
        )

    for page in pages(run(job, "--force").folder):
        final = state(page)
        page.locator("#slider").fill("1")
        assert state(page)[0] == ["2", "10", "6", "6", "1.5", "3.5"]
        assert all(now != before for now, before in zip(state(page), final, strict=True))
        assert name in page.inner_text("#coordinates") and name in page.inner_text("#clusters")
        assert "have hardly changed" in page.inner_text("#drift")


def test_the_headline_is_the_outcome_for_every_exit_code(pages, tmp_path):
    rows = np.random.default_rng(0).random((60_000, 4))
    data, slow = store(tmp_path / "x.zarr", rows, 10_000), {"init": "random", "tol": 0}
    job = write_job(tmp_path, data, 30, model=slow | {"max_iter": 40}, output=REPORT)

    def newest():
        return max(tmp_path.glob("runs/job/2*"))

    def stopped(act, code):
        command = Command(job, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        command.until("Stage: fit").process.send_signal(signal.SIGSTOP)
        act(command.process)
        command.process.send_signal(signal.SIGCONT)
        command.end(code)
        return newest()

    gap = store(tmp_path / "gap.zarr", column(*range(40), np.nan))
    failing = "--set", "evaluate.checks.n_rows.max=9"
    blocked = stopped(lambda _: (newest() / "metrics.json").mkdir(), 1)
    outcomes = {
        "Failed. ": blocked,
        "Interrupted.": stopped(lambda process: process.send_signal(signal.SIGINT), 130),
        "Stopped from outside.": stopped(lambda process: process.terminate(), 143),
        "Killed.": stopped(lambda process: process.kill(), -signal.SIGKILL),
        "changed during the run": stopped(lambda _: (data / "c/0/0").touch(), 75),
        "the job cannot be run": run(job, "--set", "features.pca=9", code=2).folder,
        "missing value (NaN) at row 40": run(job, "--set", f"input.path={gap}", code=3).folder,
        "n_rows is 60000, above 9": run(job, *failing, code=4).folder,
        "was accepted": (accepted := run(job, *failing, code=4).folder),
        "Succeeded.": run(job).folder,
    }
    cli("promote", job, accepted)
    for words, folder in outcomes.items():
        for page in pages(folder):
            assert words in page.inner_text("#outcome")
            assert ("Succeeded" in page.inner_text("main")) == (words == "Succeeded.")
            if words == "Succeeded.":
                assert "max_iter ended it after 40 iterations" in page.inner_text("main")


def test_every_cluster_can_be_found_and_is_described_from_all_its_rows(pages, tmp_path):
    years = np.repeat(np.arange(1900, 2100), np.r_[2, 61:260])
    table = pd.DataFrame({"year": years, "size": np.where(years == 1900, 900.5, 0.5)})
    table.to_parquet(tmp_path / "t.parquet")
    start = {"init": table.drop_duplicates().to_numpy().tolist()}
    fitted = run(write_job(tmp_path, "t.parquet", 200, model=start))
    table.assign(size=table["size"] + 0.25).to_parquet(tmp_path / "t.parquet")
    saved = {"path": str(fitted.folder), "n_clusters": None}
    done = run(write_job(tmp_path, "t.parquet", name="labels", model=saved, output=REPORT))
    for page in pages(done.folder):
        assert cells(page, 5) == list(map(str, range(1900, 2100)))
        page.get_by_role("button", name="Rows").click()
        assert cells(page, 1)[:2] == ["199", "198"]
        page.get_by_role("button", name="Rows").click()
        assert cells(page, 3)[:2] == ["2", "61"]
        page.fill("#find", "19")
        assert cells(page, 1) == ["19"]
        page.fill("#find", "High Size")
        assert (cells(page, 1), cells(page, 6)) == (["0"], ["900.8"])
        text = page.inner_text("main")
        assert "Nothing was fitted" in text and "teration" not in text
        assert "in the input's own units" in page.inner_text("#clarity")


def test_maps_have_north_up_each_date_and_the_other_panels_colours(pages, tmp_path):
    values = np.zeros((2, 12, 3, 1))
    values[0] = np.arange(12)[:, None, None]
    values[1] = 11 - values[0]
    days = pd.to_datetime(["2024-06-01", "2024-07-01"])
    places = {"time": days, "lat": np.arange(12.0), "lon": np.arange(3.0)}
    cube = xr.DataArray(values, places, ("time", "lat", "lon", "band"))
    cube.transpose("time", "lon", "lat", "band").to_dataset(name="v").to_netcdf(tmp_path / "c.nc")
    start = {"init": column(*range(12)).tolist()}
    done = run(write_job(tmp_path, "c.nc", 12, model=start, output=REPORT))
    for page in pages(done.folder):
        fills = "keys => keys.map(key => getComputedStyle(key).fill)"
        colours = page.locator("#clusters use").evaluate_all(fills)
        for date, from_the_top in enumerate([colours[::-1], colours]):
            page.locator("#date").fill(str(date))
            source = page.locator("#maps img:visible").get_attribute("src").partition(",")[2]
            picture = np.array(Image.open(io.BytesIO(base64.b64decode(source))).convert("RGB"))
            assert [f"rgb{tuple(pixel)}" for pixel in picture[:, 0].tolist()] == from_the_top
        assert (page.inner_text("#shown"), len(set(colours))) == ("time 2024-07-01", 12)


def test_a_kernel_shows_real_rows_and_both_spaces(pages, tmp_path):
    cli("generate", "moons", tmp_path / "m.zarr", "--rows", 1000)
    done = run(write_job(tmp_path, "m.zarr", features={"nystroem": {}}, output=REPORT))
    for page in pages(done.folder):
        shown = page.locator("#representatives tbody td:not(:first-child)").all_inner_texts()
        np.testing.assert_allclose(np.array(shown, float), np.ravel(done.centres), atol=0.01)
        assert "In the kernel's features" in page.inner_text("#scores")


def test_a_large_tree_shows_its_levels_and_links_to_the_whole_table(pages, tmp_path):
    data, tree = store(tmp_path / "x.zarr", blobs(12_000, 60)[0]), {"algorithm": "hierarchical"}
    done = run(write_job(tmp_path, data, 3000, model=tree | {"branching": 15}, output=REPORT))
    assert (done.folder / "report.html").stat().st_size < 5e6
    assert len(pd.read_csv(done.folder / "clusters.csv")) == 3000
    page = next(pages(done.folder))
    assert page.locator("a[href='clusters.csv']").count() == 2
    assert "3,000" in page.locator("#levels tr").last.inner_text()
    page.fill("#find", "/3/")
    assert 0 < len(cells(page, 1)) < 300


def test_noise_on_many_maps_stays_under_five_megabytes(tmp_path):
    data = store(tmp_path / "x.zarr", np.random.default_rng(0).random((9, 500, 500, 2), "f4"))
    start = {"init": "random", "max_iter": 30}
    done = run(write_job(tmp_path, data, 2000, model=start, output=REPORT))
    assert (done.folder / "report.html").stat().st_size < 5e6


def test_numbers_keep_the_digits_that_tell_them_apart():
    assert apart([2019.2, 2020.4, 2020.6]) == ["2019.2", "2020.4", "2020.6"]
    assert apart([0.3, 0.300012, None]) == ["0.3", "0.30001", "–"]
    assert apart([1.7e9, 1.7e9 + 60]) == ["1,700,000,000", "1,700,000,060"]
    assert apart([123456.0, 2.5e6]) == ["123,456", "2.5M"]
