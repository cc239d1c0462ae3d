"""The report, in a real browser."""

import shutil

import numpy as np
import pytest

from support import EIGHT, run, store, write_job


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the path")
def test_the_report_works_offline_and_shows_names_as_text(tmp_path):
    from playwright.sync_api import sync_playwright

    name = "<script>alert(1)</script>"
    np.savetxt(tmp_path / "t.csv", EIGHT, delimiter=",", header=f"{name},y", comments="")
    start = {"init": [[2, 10], [5, 8], [2, 5]]}
    job = write_job(tmp_path, "t.csv", 3, model=start, output={"report": True})
    run(job)
    report, trouble, requests = (run(job, "--force").folder / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 375, "height": 700})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: trouble.append(happening))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report)

        def state():
            colours = "rows => rows.map(row => row.getAttribute('class'))"
            return (
                page.locator("#coordinates td").all_inner_texts(),
                page.locator("#iterations .rows use").evaluate_all(colours),
                page.locator("#iterations .centre").nth(1).get_attribute("transform"),
            )

        final = state()
        page.locator("#slider").fill("1")
        assert state()[0] == ["2", "10", "6", "6", "1.5", "3.5"]
        assert all(now != before for now, before in zip(state(), final, strict=True))
        assert name in page.locator("#coordinates").inner_text()
        assert "Drift since" in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (trouble, requests) == ([], [report])


def test_a_thousand_clusters_stay_under_five_megabytes(tmp_path):
    data = store(tmp_path / "x.zarr", np.random.default_rng(0).random((30_000, 3)))
    job = write_job(tmp_path, data, 1000, model={"init": "random"}, output={"report": True})
    assert (run(job).folder / "report.html").stat().st_size < 5e6
