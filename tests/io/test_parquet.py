"""Tables as other programs write them: in parts, with indexes, with vectors, wide, or changing."""

import os

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pytest

from kmeans_dask import KMeans, Listener, ingest, open_points
from kmeans_dask.errors import DataError, DataWarning, MemoryLimitError
from support import stored_rows

SPARK = "STRUCT(type TINYINT, size INTEGER, indices INTEGER[], values DOUBLE[])"


def parquet(path, query):
    path.parent.mkdir(parents=True, exist_ok=True)
    duckdb.sql(query).to_parquet(str(path))
    return path


def text(path, content):
    path.write_text(content)
    return path


def rows_of(table, **settings):
    return stored_rows(open_points(table, **settings)).tolist()


@pytest.mark.parametrize("pattern", ["t.parquet", "t.parquet/*/*.parquet", "*.parquet"])
def test_numbers_in_names_compare_as_numbers(pattern, tmp_path):
    for i in range(6):
        name = f"t.parquet/day={9 + i // 3}/part.{(1, 2, 10)[i % 3]}.parquet"
        parquet(tmp_path / name, f"SELECT {i}.5 AS x")
    assert rows_of(tmp_path / pattern) == [[i + 0.5] for i in range(6)]


@pytest.mark.parametrize(
    ("pattern", "value"),
    [("", 0.5), ("/**/*.parquet", 0.5), ("/_temporary/*/*.parquet", 1.5), ("/_*/*/*.parquet", 1.5)],
)
def test_a_writers_own_files_are_passed_over_unless_named(pattern, value, tmp_path):
    folder = tmp_path / "_lake" / "t.parquet"
    for i, name in enumerate(["a", "_temporary/0/a", ".a", ".staging/a"]):
        parquet(folder / f"{name}.parquet", f"SELECT {i}.5 AS x")
    (folder / "_SUCCESS").touch()
    assert rows_of(f"{folder}{pattern}") == [[value]]


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_a_later_file_may_have_a_wider_type(form, tmp_path):
    for i, value in enumerate(["0.5::FLOAT", "16777217::DOUBLE"]):
        parquet(tmp_path / f"{i}.parquet", f"SELECT {form.format(value)} AS x")
    assert rows_of(tmp_path / "*.parquet") == [[0.5], [16777217]]


def test_parts_without_rows_say_nothing_of_the_table(tmp_path):
    parquet(tmp_path / "0.parquet", "SELECT NULL AS other LIMIT 0")
    parquet(tmp_path / "1.parquet", "SELECT 0.5::FLOAT AS x")
    assert rows_of(tmp_path / "*.parquet") == [[0.5]]
    assert open_points(tmp_path / "*.parquet").source.dtype == np.float32
    with pytest.raises(DataError, match="no rows"):
        open_points(tmp_path / "0.parquet")


@pytest.mark.parametrize(("name", "as_id"), [(None, None), ("visit", "visit")])
def test_the_index_of_a_frame_is_no_feature(name, as_id, tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5]}, pd.Index([3, 10, 40], name=name))
    frame.to_parquet(tmp_path / "pandas.parquet")
    dd.from_pandas(frame, 1).to_parquet(tmp_path / "dask.parquet")
    for writer in ("pandas", "dask"):
        assert ingest(tmp_path / f"{writer}.parquet", tmp_path / "t.zarr") == (3, ["x"], as_id)


@pytest.mark.parametrize("form", ["[{}, {}]", "[ {}  {} ]", "({}, {})", "{{{},{}}}"])
def test_vectors_in_text_are_the_features(form, tmp_path):
    rows = [[0.1, -2e-7], [3, 4.5]]
    lines = "".join(f'"{form.format(*row)}",{i}.5\n' for i, row in enumerate(rows))
    table = text(tmp_path / "t.csv", f"v,score\n{lines}")
    assert rows_of(table) == rows_of(table, columns=["v"]) == rows
    assert ingest(table, tmp_path / "t.zarr", columns=["score"]).id_column is None


def test_vectors_that_were_printed_in_part_are_refused(tmp_path):
    table = text(tmp_path / "t.csv", "v,score\n[1 2 3 4],0.5\n[1 2 ... 4],1.5\n")
    with pytest.raises(DataError, match=r"line 3, column 'v': '\.\.\.'"):
        open_points(table)


def test_ragged_lists_do_not_displace_the_numbers(tmp_path):
    lists = ["[1]", "[1, 2, 3, 4, 5]", "[1, 2, 3, 4]"]
    table = text(tmp_path / "t.csv", "v,a,b,c\n" + "".join(f'"{v}",.5,1,2\n' for v in lists))
    with pytest.warns(DataWarning, match="'v' is left out"):
        assert rows_of(table) == [[0.5, 1, 2]] * 3


def test_sparks_vectors_are_the_features(tmp_path):
    cells = ["(1, NULL, NULL, [1, 2, 3])", "(0, 3, [2], [7])", "(0, 3, [], [])", "NULL"]
    query = " UNION ALL ".join(f"SELECT {cell}::{SPARK} AS v, 0.5 AS score" for cell in cells)
    found = rows_of(parquet(tmp_path / "t.parquet", query))
    np.testing.assert_array_equal(found, [[1, 2, 3], [0, 0, 7], [0, 0, 0], [np.nan] * 3])


def test_a_line_of_units_that_reads_as_gaps_is_named(tmp_path):
    table = text(tmp_path / "t.csv", "who,x,y\n\nname,-,-\na,1.5,2\nb,2.5,7\n")
    with pytest.warns(DataWarning, match="line 3.*units_rows"):
        open_points(table, missing="skip")


def test_units_rows_count_without_a_header(tmp_path):
    table = text(tmp_path / "t.csv", "-,-\n1.5,2\n")
    assert rows_of(table, header=False, units_rows=1) == [[1.5, 2]]


@pytest.mark.parametrize(
    "totals",
    [
        "Total:,7,10\n",
        "All,7,10\n",
        ",7,10\n",
        "合計,7,10\n,,\n",
        "Total,9,2.4\ne,1,1\nf,1,1\n",
        "Subtotal,4,9\ne,1,1\n",
        "North Total,7,10\ne,1,1\nf,2,5\nSouth Total,3,6\nTotal,10,16\n",
    ],
)
def test_a_line_of_totals_is_an_error(totals, tmp_path):
    rows = 'who,x,y\n"a\nb",1.5,2\n\nc,2.5,7\nd,3,1\n'
    with pytest.raises(DataError, match="line 7 holds the totals"):
        open_points(text(tmp_path / "t.csv", rows + totals), missing="skip")


@pytest.mark.filterwarnings("error::kmeans_dask.errors.DataWarning")
@pytest.mark.parametrize(
    "rows", ["Shell,1.5,2\nTotal,2.5,7\nBP,3,1\nEni,4,4\n", "a,0,0\nb,0,1\nc,10,0\nd,10,1\n"]
)
def test_a_name_or_a_coincidence_is_no_total(rows, tmp_path):
    assert len(rows_of(text(tmp_path / "t.csv", f"who,x,y\n{rows}"))) == 4


@pytest.mark.parametrize("content", ["", "\n \r\n", "\ufeff", "\ufeff,,\n", "\n" * 300], ids=len)
def test_an_empty_file_among_others_is_passed_over(content, tmp_path):
    for i, own in enumerate([content, "x\n0.5\n", content, "x\n1.5\n"]):
        text(tmp_path / f"{i}.csv", own)
    assert rows_of(tmp_path) == [[0.5], [1.5]]


def test_a_setting_for_text_is_not_passed_over_in_silence(tmp_path):
    with pytest.warns(DataWarning, match="decimal"):
        open_points(parquet(tmp_path / "t.parquet", "SELECT 0.5 AS x"), decimal=",")


class Meddler(Listener):
    """Acts once the features are chosen, which is before the rows are read."""

    def __init__(self, act):
        self.act = act

    def notice(self, message):
        if message.startswith("Features"):
            self.act()


@pytest.mark.parametrize("fingerprint", ["files", "content"])
def test_a_table_that_changes_as_it_is_converted_leaves_no_copy(fingerprint, tmp_path):
    table = text(tmp_path / "t.csv", "x\n1.5\n")
    settings, before = {"convert_in": tmp_path / "c", "fingerprint": fingerprint}, table.stat()
    with pytest.raises(DataError, match="changed"):
        open_points(table, listener=Meddler(lambda: text(table, "x\n22.5\n")), **settings)
    os.utime(text(table, "x\n1.5\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows_of(table, **settings) == [[1.5]]


def test_a_part_that_arrives_during_a_conversion_is_noticed(tmp_path):
    text(tmp_path / "1.csv", "x\n1.5\n")
    listener = Meddler(lambda: text(tmp_path / "2.csv", "x\n2.5\n"))
    with pytest.raises(DataError, match="changed"):
        ingest(tmp_path / "*.csv", tmp_path / "t.zarr", listener=listener)


def test_a_copy_serves_only_if_it_is_whole_and_of_this_table(tmp_path):
    table = text(tmp_path / "t.csv", "x\n1.5\n")
    open_points(text(tmp_path / "other.csv", "x\n9.5\n"), convert_in=tmp_path)
    assert rows_of(table, convert_in=tmp_path) == [[1.5]]
    for damage in (lambda piece: np.save(piece, [[9.5]]), os.unlink):
        [piece] = (own for own in tmp_path.glob("input-*/*.npy") if np.load(own) == 1.5)
        damage(piece)
        assert rows_of(table, convert_in=tmp_path) == [[1.5]]


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_wide_table_loads_in_bands_under_a_limit(ending, tmp_path, monkeypatch):
    monkeypatch.setattr("kmeans_dask.io.tables.parquet._FOR_PAGES", 0.02)
    rows = np.random.default_rng(0).integers(100, size=(40, 520)) / 4
    rows[25, :300] = np.nan
    for i, part in enumerate(np.split(rows, 2)):
        frame = pd.DataFrame(part).add_prefix("x")
        getattr(frame, f"to_{ending}")(tmp_path / f"{i}.{ending}", index=False)
    if ending == "csv":
        text(tmp_path / "1.csv", (tmp_path / "1.csv").read_text() + "," * 519 + "\n")
    with dask.config.set({"kmeans-dask.memory-limit": "600MB"}):
        np.testing.assert_array_equal(rows_of(tmp_path / f"*.{ending}"), rows)


def test_a_table_that_cannot_fit_is_refused(tmp_path):
    table = parquet(
        tmp_path / "t.parquet", "SELECT [random() for _ in range(5000)] AS v FROM range(2048)"
    )
    limited = dask.config.set({"kmeans-dask.memory-limit": "500MB"})
    with limited, pytest.raises(MemoryLimitError, match=r"Reading this input.*smaller"):
        KMeans(2).fit(table)


@pytest.mark.parametrize("cell", ["w" * 5_000_000, '"' + "w, w\n" * 1_000_000 + '"'], ids=len)
def test_a_cell_may_hold_several_megabytes(cell, tmp_path):
    table = text(tmp_path / "t.csv", f"note,x,y\nshort,1.5,2\n{cell},2.5,3\nlast,3.5,9\n")
    assert rows_of(table) == [[1.5, 2], [2.5, 3], [3.5, 9]]


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16-be"])
def test_other_encodings_load_by_the_key_that_the_error_names(encoding, tmp_path):
    table, mark = tmp_path / "t.csv", "\ufeff" * (encoding == "utf-16-be")
    table.write_bytes(f"{mark}coût €,n\n1.5,2\n2.5,7\n".encode(encoding))
    for wrong in ("utf-8", "latin-1", *["utf-16"] * (not mark)):
        with pytest.raises(DataError, match=f"`encoding`.*{encoding}"):
            open_points(table, encoding=wrong)
    assert open_points(table, encoding=encoding).feature_names == ("coût €", "n")
    assert rows_of(table, encoding=encoding) == [[1.5, 2], [2.5, 7]]
