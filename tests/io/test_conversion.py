"""A text table gives the same rows and the same messages, wherever it is cut into pieces."""

import csv
import gzip
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from kmeans_dask import KMeans, open_points, write_labels
from kmeans_dask.errors import DataError, DataWarning, EmptyInputError
from kmeans_dask.io.tables import text as text_files
from support import stored_rows

NOTES = ["plain", "", "a, b", 'said "no"', "two\nlines", "1,2,3\n4,5,6\n", "é;\t", "\r\n\r\n"]


@pytest.mark.parametrize("seed", range(16))
def test_any_cuts_give_the_rows_that_were_written(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(text_files, "PIECE_BYTES", int(rng.integers(30, 400)))
    rows, notes = rng.normal(size=(40, 2)), [NOTES[i] for i in rng.integers(len(NOTES), size=40)]
    text, separator = io.StringIO(), ",;\t"[seed % 3]
    for number, cells in enumerate(
        [("x", "note", "y"), *zip(rows[:, 0], notes, rows[:, 1], strict=True)]
    ):
        ending = ("\n", "\r\n")[rng.integers(2)]
        quoting = csv.QUOTE_ALL if seed % 4 == 0 or "\r" in cells[1] else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerow(
            cells
        )
        text.write(("", "", "", "", "\n", "  \n")[rng.integers(6) * bool(number)])
    text.write(f"{separator * 2}\n" * rng.integers(200))
    encoding = ("utf-8", "latin-1", "utf-8", "utf-16")[seed // 4]
    data, path = (
        text.getvalue().encode(encoding),
        tmp_path / ("t.csv.gz" if seed % 5 == 0 else "t.csv"),
    )
    path.write_bytes(gzip.compress(data) if seed % 5 == 0 else data)
    points = open_points(
        path, columns=["x", "y"], carry=["note"], encoding=encoding, separator=separator
    )
    np.testing.assert_array_equal(stored_rows(points), rows)
    assert points.dataset.carried[0].reader()(slice(0, 40)).equals(pa.array(notes))


@pytest.mark.parametrize("size", [37, 150, 10_000])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x,ten,3", "line 62, column 'a': 'ten'"),
        ("x,1.5", "line 62 has 2 cells"),
        ('"x,1.5,3', "line 62 has a quote that is not closed"),
    ],
)
def test_a_fault_is_named_by_its_line(line, message, size, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", size)
    usual = '"x\ny",1.5,2\n\n' * 20
    (tmp_path / "t.csv").write_text(f"note,a,b\n{usual}{line}\n{usual}")
    with pytest.raises(DataError, match=message):
        open_points(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("0.5 1 2\n3 4 5.5\n", {}, [[0.5, 1, 2], [3, 4, 5.5]]),
        ('"a b"  c\n  0.5   1\n 10.5 \t 2 \n', {}, [[0.5, 1], [10.5, 2]]),
        ("a\tb\n0.5\t\t1\n2.5\t3\n", {"separator": "whitespace"}, [[0.5, 1], [2.5, 3]]),
        ("a  b\n0.5   1\n2.5 3\n", {"separator": " "}, [[0.5, 1], [2.5, 3]]),
        ("a b c\n0.5  1\n2.5 3 9\n", {"separator": " "}, [[0.5, np.nan, 1], [2.5, 3, 9]]),
        ('"a" "b"\n"1" 0.5 1\n"2" 2.5 3\n', {}, [[0.5, 1], [2.5, 3]]),  # As R writes it.
        ("a,b\r0.5,1\r2.5,+3\r", {}, [[0.5, 1], [2.5, 3]]),
        ('size,a\n5" nail,0.5\n"x" ,2.5\n', {}, [[0.5], [2.5]]),
        ("a\tb\n0.5\t\t1\n2.5\t3\n1.5\t9\n", {}, "line 2 has more cells.*`separator: whitespace`"),
        ("a;b\n1,5;2\n2,5;4.5\n", {"decimal": ","}, "'4.5' is not a number.*two decimal marks"),
        ("net amount\n1 234\n15 678\n", {}, "'1 234' is not a number.*thousands"),
        ("400 410 430 470 480\n.5 .1 .7 .2 .3\n", {}, [[0.5, 0.1, 0.7, 0.2, 0.3]]),
        ("400 410 430 470 480\n500 10 700 20 300\n", {}, "line 1 should name the columns"),
        ('a,b\n0.5,1\n2.5,"3\n', {}, "line 3 opens a quote"),
    ],
)
def test_spaces_tabs_and_quotes(text, settings, expected, tmp_path):
    (tmp_path / "t.txt").write_bytes(text.encode())
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            open_points(tmp_path / "t.txt", **settings)
    else:
        np.testing.assert_array_equal(
            stored_rows(open_points(tmp_path / "t.txt", **settings)), expected
        )


@pytest.mark.parametrize("seed", range(12))
def test_empty_rows_count_unless_they_end_the_file(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(text_files, "PIECE_BYTES", int(rng.integers(8, 60)))
    frame = pd.DataFrame(rng.normal(size=(40, 1 + seed % 3))).add_prefix("x")
    frame.loc[5 : rng.integers(30)] = np.nan
    frame.loc[rng.integers(1, 39, 5)] = np.nan
    padded = frame.reindex(range(40 + rng.integers(40)))
    options = {"sep": ",\t"[seed % 2], "lineterminator": ("\n", "\r\n")[seed // 6]}
    padded.to_csv(tmp_path / "1.csv", index=False, **options)
    pa.csv.write_csv(pa.table(padded), tmp_path / "2.csv")  # One empty cell is a blank line here.
    np.testing.assert_array_equal(stored_rows(open_points(tmp_path)), pd.concat([frame, frame]))


def test_rows_after_a_long_run_of_empty_ones_are_read(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n0.5,1\n")
    (tmp_path / "2.csv").write_text("a,b\n" + "\n" * 5000 + "1.5,2\n")
    assert stored_rows(open_points(tmp_path)).tolist() == [[0.5, 1], [1.5, 2]]


@pytest.mark.parametrize("size", [25, 10_000])
@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_stray_quotes_hide_no_rows(place, separator, size, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", size)
    notes = ["note", "a", '"Best of', "b", "c", 'pipe 5"', "d"]
    lines = [["x", "y"], *([f"{i}.5", f"{i}.25"] for i in range(6))]
    for cells, note in zip(lines, notes, strict=True):
        cells.insert(place, note)
    (tmp_path / "t.txt").write_text("".join(f"{separator.join(cells)}\n" for cells in lines))
    with pytest.raises(DataError, match="line 3 opens a quote that line 6 closes"):
        open_points(tmp_path / "t.txt")


def test_prose_of_two_lines_with_a_comma_is_one_cell(tmp_path):
    frame = pd.DataFrame({"text": ["Hello,\nthanks", "Good, cheap\nand quick"], "x": [0.5, 1.5]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert stored_rows(open_points(tmp_path / "t.csv")).tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize("name", ["0.csv", "2.csv"])
@pytest.mark.parametrize("skip_rows", [0, 1])
@pytest.mark.parametrize("line", ["<Error>AccessDenied</Error>", '{"a":1,"b":2}\n', "1.5,2.5\n"])
def test_a_file_of_one_line_must_be_a_header(line, skip_rows, name, tmp_path):
    (tmp_path / "1.csv").write_text("title\n" * skip_rows + "a,b\n0.5,1\n")
    (tmp_path / name).write_text("title\n" * skip_rows + "b,note,a\n")
    assert open_points(tmp_path, skip_rows=skip_rows).n_rows == 1
    (tmp_path / name).write_text(line)
    for path in (tmp_path, tmp_path / name):  # An incremental run opens each file alone.
        with pytest.raises(DataError, match=name) as caught:
            open_points(path, columns=["a", "b"], skip_rows=skip_rows)
        assert not isinstance(caught.value, EmptyInputError)


@pytest.mark.parametrize("size", [9, 10_000])
@pytest.mark.parametrize("top", ["title\r\r\nx\r\r\nkg\r\r\n", "title\r\nx\r\nkg\r\n"])
def test_a_doubled_carriage_return_ends_one_line(top, size, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", size)
    (tmp_path / "t.csv").write_bytes(f"{top}0.5\r\r\n1.5\r\r\n\r\r\n2.5\r\r\n".encode())
    found = stored_rows(open_points(tmp_path / "t.csv", skip_rows=1, units_rows=1))
    np.testing.assert_array_equal(found, [[0.5], [1.5], [np.nan], [2.5]])


@pytest.mark.filterwarnings("error::kmeans_dask.errors.DataWarning")
@pytest.mark.parametrize("names", [("Total", "Shell"), ("Total knee", "Hip"), ("All", "Adults")])
def test_half_the_rows_of_a_balanced_table_are_no_totals(names, tmp_path):
    frame = pd.DataFrame({"name": names * 20, "year": np.repeat([2025, 2026], 20), "dose": 0.5})
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert open_points(tmp_path / "t.csv").n_rows == 40


def test_a_labelled_row_in_which_few_columns_add_up_is_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("who,x,y,z\nTotal,2.5,3,4\n" + "a,0.5,1,2\n" * 5)
    with pytest.warns(DataWarning, match="line 2 looks like a total"):
        open_points(tmp_path / "t.csv")


FULL_DISK = """
import resource, sys
from kmeans_dask import export_labels, open_points
from kmeans_pipeline.errors import describe

folder = sys.argv[1]
convert = lambda: open_points(f"{folder}/t.csv", id_column="who", convert_in=folder)
export = lambda: export_labels(f"{folder}/labels.zarr", f"{folder}/labels.csv")
for limit, write in ((10_000, convert), (100_000, convert), (10_000, export)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    try:
        write()
    except OSError as error:
        print(describe(error)[1])
"""


def test_a_full_disk_is_named_with_its_folder(tmp_path):
    """The three limits stop the features, the ids and a CSV export."""
    rows = np.arange(4000)[:, None] / 8
    pd.DataFrame({"who": "w" * 100, "x": rows[:, 0]}).to_csv(tmp_path / "t.csv", index=False)
    write_labels(KMeans.from_centers([[0]]), rows, tmp_path / "labels.zarr", distances=True)
    # Without -B, the limit would cut Python's own cached bytecode short.
    said = subprocess.check_output([sys.executable, "-B", "-c", FULL_DISK, tmp_path], text=True)
    assert said.count(f"The disk is full: File too large ({tmp_path}") == 3


@pytest.mark.parametrize("size", [20_000, 100_000])
def test_bytes_that_are_not_utf8_are_refused_in_a_file_of_any_size(size, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", size)
    (tmp_path / "t.csv").write_bytes(b"x,note\n" + b"0.5,plain\n" * 6000 + b"1.5,caf\xe9\n")
    with pytest.raises(DataError, match="`encoding`"):
        open_points(tmp_path / "t.csv", columns=["x"])
