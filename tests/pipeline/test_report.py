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
from sklearn.datasets import load_sample_image

from kmeans_pipeline.report.charts import _image_shape, apart, percent
from processes import Command
from support import EIGHT, blobs, cli, column, customers, run, store, write_job

REPORT = {"report": True}
PHONE, DESKTOP = 375, 1280
#: Elements whose content is hidden, and which a reader cannot scroll.
CUT_OFF = """() => [...document.querySelectorAll("main *")].filter((e) => {
  const box = e.getBoundingClientRect(), frame = e.closest("figure > svg")?.getBoundingClientRect();
  if (e.tagName === "text") return box.left < frame.left - 1 || box.right > frame.right + 1;
  if (e.matches("th, td, button, pre")) return e.scrollWidth > e.clientWidth + 1;
  return !e.closest(".scroll, svg") && box.right > innerWidth;
}).map((e) => e.outerHTML.slice(0, 80))"""
WIDTHS = "images => images.map(image => image.naturalWidth)"
LINES = """(e) => {
  const range = document.createRange();
  range.selectNodeContents(e);
  return range.getClientRects().length;
}"""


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
        "The check n_rows allows at most 9, and measured 60,000": run(job, *failing, code=4).folder,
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
        assert page.locator("#maps .entry").last.inner_text().startswith("11: very high")
        assert (page.inner_text("#shown"), len(set(colours))) == ("time 2024-07-01", 12)


def test_a_kernel_shows_real_rows_and_both_spaces(pages, tmp_path):
    cli("generate", "moons", tmp_path / "m.zarr", "--rows", 1000)
    done = run(write_job(tmp_path, "m.zarr", features={"nystroem": {}}, output=REPORT))
    for page in pages(done.folder):
        shown = page.locator("#representatives tbody td:not(:first-child)").all_inner_texts()
        np.testing.assert_allclose(np.array(shown, float), np.ravel(done.centres), atol=0.01)
        assert "In the kernel's features" in page.inner_text("#scores")


def test_a_perfect_kernel_result_is_called_so_and_is_not_named_after_noise(pages, tmp_path):
    cli("generate", "circles", tmp_path / "c.zarr", "--rows", 2000)
    kernel = {"features": {"nystroem": {}}, "output": REPORT}
    done = run(write_job(tmp_path, "c.zarr", evaluate={"reference": "labels"}, **kernel))
    for page in pages(done.folder):
        assert page.inner_text("#agreement").startswith("They agree exactly")
        assert page.inner_text("#clarity").startswith("Separated by gaps")
        assert sorted(cells(page, 2)) == ["0 (100.0%)", "1 (100.0%)"]
        assert sorted(cells(page, 3)) == ["inner", "outer"]
        assert "was published" in page.inner_text("#outcome")
        assert all(len(text) > 40 for text in page.locator("#scores .meaning").all_inner_texts())
    store(tmp_path / "noise.zarr", np.random.default_rng(0).normal(size=(2000, 2)))
    kernel["features"]["nystroem"]["kernel"] = "rbf"
    page = next(pages(run(write_job(tmp_path, "noise.zarr", name="noise", **kernel)).folder))
    assert page.inner_text("#clarity").startswith("Not separated by gaps")


def test_categories_and_known_labels_are_shown_as_text(pages, tmp_path):
    table = customers(600, gaps=0)
    table["tier"] = np.where(table["spend"] > 400, "<b>gold</b>", "basic")
    table.to_parquet(tmp_path / "t.parquet")
    features = {"log": ["spend"], "one_hot": ["region"], "scale": "robust"}
    sections = {"features": features, "evaluate": {"reference": "tier"}, "output": REPORT}
    done = run(write_job(tmp_path, "t.parquet", 3, **sections))
    shares = pd.crosstab(done.labels, table["tier"], normalize="index")
    expected = [f"{row.idxmax()} ({row.max():.1%})" for _, row in shares.iterrows()]
    north = (table["region"] == "north").groupby(done.labels).mean()
    for page in pages(done.folder):
        assert cells(page, 2) == expected
        hits = pd.crosstab(done.labels, table["tier"]).max(axis=1).sum()
        assert f"{hits / 600:.1%} have the commonest label" in page.inner_text("#agreement")
        assert cells(page, 10) == list(map(percent, north))
        page.fill("#find", "asic")
        assert cells(page, 1) == []
        page.fill("#find", "label basic")
        assert len(cells(page, 1)) == 2
        page.fill("#find", "gold")
        assert len(cells(page, 1)) == 1


def test_more_clusters_than_known_labels_are_not_called_a_disagreement(pages, tmp_path):
    cli("generate", "moons", tmp_path / "m.zarr", "--rows", 1000)
    done = run(write_job(tmp_path, "m.zarr", 30, evaluate={"reference": "labels"}, output=REPORT))
    text = next(pages(done.folder)).inner_text("#agreement")
    assert text.startswith("Each cluster holds mostly one") and "the 1,000 rows with" in text


def test_the_means_of_many_unnamed_features_are_drawn(pages, tmp_path):
    cli("generate", "digits", tmp_path / "digits.zarr")
    done = run(write_job(tmp_path, "digits.zarr", 10, output=REPORT))
    for page in pages(done.folder):
        source = page.locator("img.mean").nth(3).get_attribute("src").partition(",")[2]
        picture = np.array(Image.open(io.BytesIO(base64.b64decode(source))))
        assert picture.shape == (8, 8)
        assert np.corrcoef(picture.ravel(), done.centres[3])[0, 1] > 0.99
    peaks = np.exp(-((np.arange(256) - 60 * (1 + np.arange(300)[:, None] % 3)) ** 2) / 500)
    store(tmp_path / "spectra.zarr", peaks + np.random.default_rng(0).normal(0, 0.05, peaks.shape))
    for page in pages(run(write_job(tmp_path, "spectra.zarr", 3, "s", output=REPORT)).folder):
        assert page.locator("img.mean").evaluate_all(WIDTHS) == [160] * 3


@pytest.mark.parametrize("examples", [[], ["title"]])
def test_examples_come_before_the_columns_and_ids_can_be_searched(pages, tmp_path, examples):
    table = pd.DataFrame({"id": [f"C{i}" for i in range(6)], "x": [0.0, 1, 2, 50, 51, 52]})
    table.assign(title=list("uuuvvv")).to_parquet(tmp_path / "t.parquet")
    sections = {"input": {"id_column": "id"}, "output": REPORT | {"examples": examples}}
    for page in pages(run(write_job(tmp_path, "t.parquet", 2, **sections)).folder):
        headings = [text.strip() for text in page.locator("#clusters th").all_text_contents()]
        assert (headings.index("Typical rows") < headings.index("x")) == bool(examples)
        assert page.locator("#clusters .overall td").count() == len(headings)
        page.fill("#find", "C4")
        [shown] = cells(page, headings.index("Typical rows") + 1)
        assert "C4" in shown


def test_images_are_told_from_spectra_and_embeddings():
    photo, random = load_sample_image("china.jpg") / 255, np.random.default_rng(0)
    for shape in [(32, 32, 3), (28, 28), (12, 40), (96, 96, 3)]:
        patches = [photo[y : y + shape[0], y : y + shape[1]] for y in range(100, 300, 20)]
        rows = np.reshape(patches if shape[2:] else np.mean(patches, axis=-1), (10, -1))
        assert _image_shape(rows) == shape
    for d in (16, 64, 101, 768):
        assert _image_shape(random.normal(size=(10, d))) == ()
        assert _image_shape(random.normal(size=(10, d)).cumsum(axis=1)) == ()


def test_a_table_of_200_clusters_can_be_read_searched_and_printed(pages, tmp_path):
    names = ["vibration", "bearing_temperature_celsius", "oil pressure"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(8000, 3)), columns=names)
    table.to_parquet(tmp_path / "t.parquet")
    done = run(write_job(tmp_path, "t.parquet", 200, output=REPORT))
    for page in pages(done.folder):
        shown = cells(page, 2)
        assert all(name.count(column) <= 1 for name in shown for column in names)
        for query, found in {"cluster 137": ["137"], "#7, 19": ["7", "19"]}.items():
            page.fill("#find", query)
            assert cells(page, 1) == found
        page.fill("#find", "low oil  high vibration")
        expected = [name for name in shown if "high vibration" in name and "low oil" in name]
        assert cells(page, 2) == expected != []
        page.fill("#find", "very high oil")
        assert cells(page, 2) == [name for name in shown if "very high oil" in name] != []
        page.fill("#find", "")

        frame = page.locator(".scroll:has(#clusters)")
        frame.evaluate("e => e.scrollTop = 900")
        page.get_by_role("button", name="Rows").dispatch_event("click")
        assert frame.evaluate("e => e.scrollTop") == 0
        assert page.locator(".overall td").count() == page.locator("#clusters th").count()
        assert page.get_by_role("button", name=names[1]).evaluate(LINES) == 1

        page.locator("#clusters td[data-v='137']:first-child a").click()
        lit = page.locator("#plots .rows use:not(.dimmed)").count()
        assert page.inner_text("#highlighted") == f"{shown[137]}: {lit} of the sampled rows"
        assert 0 < lit < 100 and page.locator("#plots .centre:nth-of-type(139) .found").count() == 1

        page.emulate_media(media="print")
        assert frame.evaluate("e => [e.scrollHeight, e.scrollWidth]") == frame.evaluate(
            "e => [e.clientHeight, e.clientWidth]"
        )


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


def test_known_labels_are_shown_in_full_or_by_a_row_that_has_them(tmp_path):
    table = pd.DataFrame({"x": [0.5, 1.5, 9.5, 9.7], "day": [20240101, None, 20240102, 20240102]})
    table.to_parquet(tmp_path / "t.parquet")
    cli("ingest", tmp_path / "t.parquet", tmp_path / "t.zarr", "--columns=x", "--reference=day")
    expected = {"t.parquet": ["20240101", "20240102"], "t.zarr": ["as in row 0", "as in row 2"]}
    for name, labels in expected.items():
        sections = {"evaluate": {"reference": "day"}, "input": {"columns": ["x"]}}
        clusters = run(write_job(tmp_path, name, **sections)).read("metrics.json")["clusters"]
        assert sorted(cluster["commonest_label"] for cluster in clusters) == labels
