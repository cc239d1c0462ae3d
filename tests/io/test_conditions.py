"""`where`, against copies that DuckDB filtered."""

import datetime
import json
import pickle

import anndata
import deltalake
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from file_samples import COUNTS, ROWS, written
from kmeans_dask import KMeans, export_labels, open_points, write_labels
from kmeans_dask.errors import DataError, EmptyInputError, SettingError
from kmeans_dask.io.manifest import StoredFile
from kmeans_dask.io.tables import parquet
from support import bits_of, cli, refusal, run, stored_rows, write_job

TODAY = datetime.date(2027, 1, 31)
WINDOW = "day > $date - INTERVAL 7 DAY and day <= $date"


def orders(seed, n=300):
    """Sorted by day, with nulls in every column but the features."""
    rng = np.random.default_rng(seed)

    def gappy(values):
        return pa.array(values, mask=rng.random(n) < 0.1)

    days = np.datetime64(TODAY) - np.sort(rng.integers(5, size=n))[::-1]
    columns = {
        "id": np.arange(n),
        "x": rng.normal(size=n).round(3),
        "y": rng.normal(size=n).round(3),
        "day": days,
        "amount": gappy(np.sort(rng.normal(size=n)).round(2)),
        "items": gappy(np.sort(rng.integers(20, size=n))),
        "region": gappy(np.sort(rng.choice(["NA", "eu", "it's"], n))),
        "cancelled": gappy(rng.random(n) < 0.3),
        "seen": gappy(days + rng.integers(86_400, size=n).astype("m8[s]")),
    }
    return pa.table(columns)


def write_file(table, path, group_rows):
    if path.suffix == ".parquet":
        pq.write_table(table, path, group_rows)
    elif path.suffix == ".arrow":
        feather.write_feather(table, path, chunksize=group_rows)
    else:
        duckdb.from_arrow(table).query("t", f"COPY t TO '{path}'")


def write_layout(table, folder, kind, is_partitioned, group_rows):
    if kind == "delta":
        deltalake.write_deltalake(folder, table[:0], partition_by=["day"] * is_partitioned or None)
    for day in table["day"].unique():
        part = table.filter(pa.compute.equal(table["day"], day))
        if kind == "delta":
            deltalake.write_deltalake(folder, part, mode="append")
            continue
        (own := folder / (f"day={day}" if is_partitioned else str(day))).mkdir(parents=True)
        write_file(part.drop_columns(["day"] * is_partitioned), own / f"part.{kind}", group_rows)


comparisons = st.builds(
    lambda pair, operator, is_mirrored: f" {operator} ".join(pair[::-1] if is_mirrored else pair),
    st.one_of(
        st.tuples(st.just("amount"), st.sampled_from(["0", "-0.5", "1e0", "x", "NULL"])),
        st.tuples(st.just("ITEMS"), st.sampled_from(["0", "7", "9.5", "19", "2 * 3"])),
        st.tuples(st.just("region"), st.sampled_from(["'eu'", "'NA'", "'it''s'"])),
        st.tuples(
            st.sampled_from(["day", "seen"]),
            st.sampled_from(["$date", "$date - INTERVAL 2 DAY", "'2027-01-28'"]),
        ),
    ),
    st.sampled_from(["<", "<=", "=", ">", ">=", "<>"]),
    st.booleans(),
)
others = [
    *("cancelled", "region IS NULL", "items IN (3, 12)", "items NOT IN (3, 12)", "id % 3 = 0"),
    *("amount BETWEEN -0.2 AND 0.7", "region LIKE 'e%'", "region = 'EU' COLLATE NOCASE"),
    *("dayofweek(day) = 5", "coalesce(items, 0) < 4", "true"),
]
conditions = st.recursive(
    comparisons | st.sampled_from(others),
    lambda inner: (
        st.builds("({}) {} ({})".format, inner, st.sampled_from(["AND", "OR"]), inner)
        | inner.map("NOT ({})".format)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(
    where=conditions,
    kind=st.sampled_from(["parquet", "parquet", "csv", "arrow", "jsonl", "delta"]),
    is_partitioned=st.booleans(),
    group_rows=st.sampled_from([7, 25, 1000]),
    seed=st.integers(0, 9),
)
def test_a_job_has_the_bytes_of_one_on_a_filtered_copy(
    tmp_path_factory, where, kind, is_partitioned, group_rows, seed
):
    folder, table = tmp_path_factory.mktemp("where"), orders(seed)
    write_layout(table, folder / "in", kind, is_partitioned, group_rows)
    query = f"SELECT * FROM (SELECT *, $date AS today FROM t) WHERE {where} ORDER BY id"
    with duckdb.connect() as database:
        copy = pa.table(database.register("t", table).sql(query, params={"date": TODAY}))
    pq.write_table(copy, folder / "copy.parquet")
    keys = {"columns": ["x", "y"], "id_column": "id"}
    shared = {"k": min(3, len(copy)) or 1, "output": {"export": "csv"}}
    job = write_job(folder, "in", input=keys | {"where": where}, **shared)
    if not len(copy):
        assert "matches `where`" in refusal("run", job, "--date", TODAY, code=3)
        return
    ours = run(job, "--date", TODAY)
    theirs = run(write_job(folder, "copy.parquet", name="copy", input=keys, **shared))
    assert ours.bytes == theirs.bytes
    assert (ours.folder / "labels.csv").read_text() == (theirs.folder / "labels.csv").read_text()


@pytest.fixture
def numbers(tmp_path):
    a = [*range(1, 11), None]
    table = {"a": a, "b": [np.nan, *range(10)], "code": [f"{i:02}" for i in range(11)]}
    pq.write_table(pa.table(table | {"tags": [["x"]] * 3 + [[]] * 8}), tmp_path / "t.parquet", 2)
    return tmp_path / "t.parquet"


def test_a_null_condition_leaves_its_row_out(numbers):
    points = pickle.loads(pickle.dumps(open_points(numbers, columns=["a"], where="a > 6")))
    assert (points.n_rows, KMeans(1).fit(points).cluster_centers_.item()) == (4, 8.5)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("b > 7.5 and a > 0", [1, 10]),  # NaN is the highest number, and no statistic shows it.
        ("code = 3", [4]),
        ("code IN (3, 9)", [4, 10]),
        ("len(list_filter(tags, lambda tag: tag = 'x')) > 0 -- a comment", [1, 2, 3]),
        ("a < year(age($date, DATE '2024-01-01'))", [1, 2]),
    ],
)
def test_statistics_never_hide_a_row(numbers, where, kept):
    points = open_points(numbers, columns=["a"], where=where, date=TODAY)
    assert stored_rows(points).ravel().tolist() == kept


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("a IN (SELECT * FROM read_csv('t.csv'))", "no query"),
        ("a > 0; SELECT 1", "further statement"),
        ("a > 0; COPY (SELECT 1) TO 'x.csv'", "further statement"),
        ("a > 0 UNION SELECT 2", "one condition"),
        ("a > 0 LIMIT 1", "one condition"),
        ("row_number() OVER () < 3", "window"),
        ("random() < 0.5", "uses random"),
        ("NOW() > DATE '2020-01-01'", r"write \$date"),
        ("current_date > DATE '2020-01-01'", "uses current_date"),
        ("ago(INTERVAL 1 DAY) IS NULL", "uses ago"),
        ("age(DATE '2020-01-01') IS NULL", "uses age"),
        ("a > $limit", r"\$limit"),
        ("a >", "not valid SQL"),
    ],
)
def test_a_condition_that_reaches_beyond_its_row_is_refused_before_any_read(where, message):
    with pytest.raises(SettingError, match=message):
        open_points("absent.parquet", where=where)


@pytest.mark.parametrize("where", ["read_csv('t.csv') IS NULL", "a > avg(a)", "tags > 1", "f(a)"])
def test_a_condition_that_cannot_be_evaluated_is_a_setting_error(numbers, where):
    with pytest.raises(SettingError, match="Cannot evaluate where"):
        open_points(numbers, columns=["a"], where=where)


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_errors_name_the_column_and_the_row_of_the_file(tmp_path, kind):
    table = pa.table({"amount": [0, 0, 1, 1], "x": ["bad", "1.5", "2.5", "worse"]})
    write_file(table, path := tmp_path / f"t.{kind}", 2)
    with pytest.raises(DataError, match="Did you mean 'amount'"):
        open_points(path, where="amuont > 0", columns=["x"])
    with pytest.raises(EmptyInputError, match=r"No row of .* matches"):
        open_points(path, where="amount > 5", columns=["x"])
    with pytest.raises(DataError, match=rf"t\.{kind}, (row 3|line 5).*'worse'"):
        KMeans(1).fit(open_points(path, where="amount > 0", columns=["x"]))


def test_row_groups_are_pruned_by_their_statistics(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(1000), "x": np.ones(1000)}), tmp_path / "t.parquet", 100)
    read, groups = parquet._stored_batches, set()
    monkeypatch.setattr(parquet, "_stored_batches", lambda *a: groups.add(a[2]) or read(*a))
    points = open_points(tmp_path, columns=["x"], where="n BETWEEN 250 AND 310 OR n = 999")
    assert (len(stored_rows(points)), groups) == (62, {2, 3, 9})


def write_day(folder, age, seed=0):
    (own := folder / f"day={TODAY - datetime.timedelta(age)}").mkdir(parents=True, exist_ok=True)
    rows = np.random.default_rng([seed, abs(age)]).normal(size=(20, 2))
    table = {"x": rows[:, 0], "y": rows[:, 1], "cancelled": np.arange(20) < 5}
    pq.write_table(pa.table(table), own / "part.parquet")


@pytest.fixture
def opened(monkeypatch):
    """The names of the Parquet files of the input that were opened."""
    names, open_ = set(), parquet._opened

    def watched(file: StoredFile):
        names.update({file.name} if "/day=" in file.name else ())
        return open_(file)

    monkeypatch.setattr(parquet, "_opened", watched)
    return names


def test_a_window_opens_only_its_files_and_skips_while_they_are_the_same(tmp_path, opened):
    for age in range(1000):
        write_day(tmp_path / "in", age)
    job = write_job(tmp_path, "in", input={"where": WINDOW})
    first = run(job, "--date", TODAY)
    assert (first.summary["n_rows"], len(opened)) == (140, 7)
    write_day(tmp_path / "in", 50, seed=1)
    assert run(job, "--date", TODAY).status == "skipped"
    assert run(job, "--date", "2027-01-30").status == "succeeded"
    again = run(first.folder / "job.yaml", "--set", "name=again")
    assert again.bytes == first.bytes


@pytest.mark.parametrize("column", ["day", "seen"])
def test_a_job_skips_if_a_later_date_chooses_the_same_rows(tmp_path, column):
    write_layout(orders(0), tmp_path / "in", "parquet", True, 25)
    keys = {"columns": ["x", "y"], "where": f"{column} > $date - INTERVAL 30 DAY AND NOT cancelled"}
    job = write_job(tmp_path, "in", input=keys)
    statuses = [run(job, "--date", day).status for day in (TODAY, "2027-02-02", "2027-02-28")]
    assert statuses == ["succeeded", "skipped", "succeeded"]


def test_the_date_is_today_where_the_job_is_scheduled(tmp_path):
    write_day(tmp_path / "in", 0)
    dates = []
    for zone in ("Etc/GMT+12", "Etc/GMT-14"):
        sections = {"schedule": {"cron": "0 2 * * *", "timezone": zone}}
        job = write_job(tmp_path, "in", input={"where": "day <> $date + 9999"}, **sections)
        dates.append(json.loads(cli("run", job, "--dry-run", "--json").stdout)["job"]["date"])
    assert dates[0] < dates[1]
    assert "a date such as" in refusal("run", job, "--date", "31/01/2027", code=2)
    assert "date has no effect" in cli("run", write_job(tmp_path, "in"), "--date", TODAY).stderr


def test_an_incremental_window_reads_only_its_new_file(tmp_path, opened):
    for age in range(-1, 9):
        write_day(tmp_path / "in", age)
    KMeans(2).fit(tmp_path / "in").save(tmp_path / "model.zarr")
    sections = {"input": {"where": f"{WINDOW} and not cancelled"}, "model": {"path": "model.zarr"}}
    job = write_job(tmp_path, "in", None, output={"incremental": True}, **sections)
    run(job, "--date", TODAY)
    opened.clear()
    moved = run(job, "--date", "2027-02-01")
    assert opened == {f"{tmp_path}/in/day=2027-02-01/part.parquet"}
    whole = run(write_job(tmp_path, "in", None, "whole", **sections), "--date", "2027-02-01")
    assert moved.labels.tolist() == whole.labels.tolist() and len(whole.labels) == 7 * 15


def test_partition_names_compare_as_numbers_and_choose_among_any_files(tmp_path):
    for month in range(1, 13):
        (folder := tmp_path / f"year=2026/month={month:02}").mkdir(parents=True)
        np.save(folder / "part.npy", [[month]])
    for where in ("month > 8", "make_date(year, month, 1) > '2026-08-15'", "month >= '09'"):
        assert stored_rows(open_points(tmp_path, where=where)).ravel().tolist() == [9, 10, 11, 12]
    with pytest.raises(DataError, match="no member 'mnth'"):
        open_points(tmp_path, where="mnth > 8")


@pytest.mark.filterwarnings("ignore:.*zarr v2")
@pytest.mark.parametrize("name", ["cells.h5ad", "counts.h5ad", "columns.h5ad", "adata.zarr"])
@pytest.mark.parametrize("form", ["path", "object"])
def test_the_columns_of_obs_choose_cells(tmp_path, name, form):
    path = written(tmp_path, name)
    data = anndata.read_zarr(path) if name.endswith("zarr") else anndata.read_h5ad(path)
    chosen = (data.obs["kind"].isin(["a", "c"]) & data.obs["age"].notna()).to_numpy()
    source = path if form == "path" else data
    points = open_points(source, where="kind <> 'b' and age = 1", chunk_rows=32, weights="age")
    model = KMeans(3).fit(points)
    assert bits_of(model) == bits_of(KMeans(3).fit((ROWS if "cells" in name else COUNTS)[chosen]))
    write_labels(model, points, tmp_path / "labels.zarr", distances=True)
    export_labels(tmp_path / "labels.zarr", tmp_path / "labels.csv", data=points)
    assert list(pd.read_csv(tmp_path / "labels.csv")["id"]) == list(data.obs_names[chosen])
    with pytest.raises(DataError, match=r"Did you mean '(obs/)?kind'"):
        open_points(source, where="kinds = 'a'")


def test_a_frame_and_a_cube_are_told_what_to_use(tmp_path):
    with pytest.raises(SettingError, match="Filter it with its own library"):
        open_points(pd.DataFrame({"a": [1.0]}), where="a > 0")
    with pytest.raises(SettingError, match="use `select`"):
        open_points(written(tmp_path, "four.nc"), where="lat > 0")


def test_init_predict_and_a_cluster_take_a_condition_and_several_paths(tmp_path):
    write_layout(table := orders(1), tmp_path / "in", "parquet", True, 25)
    paths = sorted((tmp_path / "in").iterdir())[1:]
    flags = ["--where", "day < $date and not cancelled", "--date", TODAY]
    text = cli("init", *paths, *flags, "--columns", "x,y").stdout
    (job := tmp_path / "job.yaml").write_text(text)
    assert "$date" in text and "date:" not in text
    done = run(job, "--date", TODAY)
    workers = "compute={scheduler: local, workers: 2}"
    assert run(job, "--date", TODAY, "--set", "name=two", "--set", workers).bytes == done.bytes
    cli("predict", done.folder, *paths, tmp_path / "out.csv", *flags)
    frame = table.to_pandas()
    ids = frame["id"][(frame["cancelled"] == 0) & frame["day"].isin(frame["day"].unique()[1:-1])]
    found = pd.read_csv(tmp_path / "out.csv")
    assert (list(found["id"]), list(found["label"])) == (list(ids), list(done.labels))
    (tmp_path / "link").symlink_to(paths[0])
    for repeated in (paths[0], tmp_path / "link", tmp_path / "in"):
        with pytest.raises(DataError, match="count twice"):
            open_points([paths[0], repeated])


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        (["01234", "1234", "02000"], "k = '01234' or k like '02%'", [0, 2]),
        (["07", "7", "8"], "k = '07'", [0]),
        (["09", "10", "11"], "k > 9", [1, 2]),
        (["0.5", "2.5", "10.0"], "k > 3", [2]),
        (["2027-1-1", "2027-1-2", "2027-1-10"], "k > '2027-01-02'", [2]),
        (["20261231", "20270101", "20270102"], "strptime(k::text, '%Y%m%d') > '2027-01-01'", [2]),
    ],
)
def test_folder_names_compare_as_what_they_hold(tmp_path, values, where, expected):
    for number, value in enumerate(values):
        (tmp_path / f"k={value}").mkdir()
        pq.write_table(pa.table({"x": [number]}), tmp_path / f"k={value}" / "a.parquet")
    assert sorted(stored_rows(open_points(tmp_path, columns=["x"], where=where)).flat) == expected


def test_json_lines_keep_their_text_and_compare_times_as_times(tmp_path):
    table = pd.DataFrame(
        {"x": np.arange(24.0), "at": pd.date_range("2027-01-01", periods=24, freq="h")}
    )
    table["day"], table["big"] = "2027-01-01", np.uint64(2**63) + np.arange(24, dtype="u8")
    table.to_json(path := tmp_path / "t.jsonl", orient="records", lines=True, date_format="iso")
    where = "\"at\" >= '2027-01-01 12:00:00' and day = $date"
    points = open_points(path, columns=["x"], where=where, date="2027-01-01", carry=["day", "big"])
    first = [column.reader()(slice(0, 1))[0].as_py() for column in points.dataset.carried]
    assert (points.n_rows, first) == (12, ["2027-01-01", 2**63 + 12])
