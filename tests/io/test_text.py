"""CSV and Parquet, as people save them."""

import csv
import gzip

import duckdb
import numpy as np
import pytest
import zarr

from kmeans_dask import ingest
from kmeans_dask.errors import DataError
from support import blobs, cli, refusal, run, store, write_job

CLEAN = "client,dépense,visites\na,1.5,20\nb,2.25,1300\nc,10.5,7\nd,11.75,41\n"
ROWS = [[1.5, 20], [2.25, 1300], [10.5, 7], [11.75, 41]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, text, name="t.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    found = ingest(folder / name, folder / "out.zarr", **options)
    return found.columns, zarr.open(folder / "out.zarr")["points"][...].tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CLEAN, {"id_column": "client"}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r\n", 2), {}),
        (CLEAN.replace("\nb", "\n  \nb"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n") + ",,\n", {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("é", "e\u0301"), {}),
        ("Sales, by client\n\n" + CLEAN, {}),
        ("Sales,,\n,,\n" + CLEAN, {}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        ("a,b,c\n\n" + CLEAN, {"skip_rows": 2}),
        (CLEAN.replace("\na,", "\n,EUR,count\na,"), {"units_rows": 1}),
        (EUROPEAN, {"decimal": ","}),
        (EUROPEAN.replace("1300", "1.300"), {"decimal": ",", "thousands": "."}),
        (CLEAN.replace("1300", '"1,300"'), {"thousands": ","}),
        (CLEAN.encode("latin-1"), {"encoding": "latin-1"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "it's [1].csv.gz"}),
    ],
)
def test_a_saved_form_gives_the_clean_result(text, options, tmp_path):
    assert read(tmp_path, text, **options) == (["dépense", "visites"], ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("\na,", "\n,EUR,count\na,"), "line 2, column 'dépense'.*units_rows"),
        (EUROPEAN, "line 2, column 'dépense': '1,5'.*decimal"),
        (CLEAN.replace("1300", '"1,300"'), "line 3, column 'visites'.*thousands"),
        (CLEAN.replace(",", ";").replace("1300", "1.300"), "'visites'.*decimals or thousands"),
        (CLEAN.replace("10.5", "ten"), "line 4, column 'dépense': 'ten'"),
        (CLEAN.replace("5,", "5 €,"), "line 2, column 'dépense'"),
        (CLEAN.replace("10.5,7", "10.5"), "line 4 has 2 cells"),
        (CLEAN.replace("10.5", "10,5"), "line 4 has more cells"),
        (CLEAN.partition("\n")[2], "line 1 should name the columns.*header: false"),
        (CLEAN.encode("latin-1"), "encoding"),
        (CLEAN.replace("visites", "dépense"), "2 columns named"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("n,x\n" + "".join(f"{7 * i + 1},0.5\n" for i in range(30)), "'n'.*id_column"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_mend(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_ids_are_not_features_and_the_log_says_why(tmp_path):
    lines = [f"{i},{97 * i % 13},{i + 50},0{i},x{i},{i / 2}" for i in range(9)]
    (tmp_path / "t.csv").write_text("\n".join([",user_id,line,zip,name,value", *lines]))
    said = cli("ingest", tmp_path / "t.csv", tmp_path / "t.zarr").stderr
    assert "Features: 'value'." in said
    for reason in ("'user_id' (an id)", "'line' (an id)", "'zip' (codes", "'name' (text)"):
        assert reason in said


def test_a_gap_is_an_error_or_is_skipped_and_counted(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.replace("10.5", "n/a"))
    job = write_job(tmp_path, "t.csv")
    said = refusal("run", job, code=3)
    assert "t.csv" in said
    assert "row 2, column 'dépense'" in said
    done = run(job, "--set", "input.missing=skip")
    assert (done.labels[2], done.read("metrics.json")["n_skipped"]) == (-1, 1)


def test_a_row_of_only_gaps_keeps_its_place(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n0.5,1\n,\n9.5,7\n,\n")
    job = write_job(tmp_path, "t.csv", 1, input={"missing": "skip"})
    assert run(job).labels.tolist() == [0, -1, 0]


def test_the_same_numbers_in_any_container_give_the_same_labels(tmp_path):
    rows = blobs(5000, spread=1)[0]
    store(tmp_path / "x.zarr", rows, 700)
    np.save(tmp_path / "x.npy", rows)
    np.savetxt(tmp_path / "x.csv", rows, delimiter=",", header="a,b,c,d", comments="")
    table = duckdb.read_csv(str(tmp_path / "x.csv"))
    table.limit(3000).to_parquet(str(tmp_path / "part-1.parquet"))
    table.limit(2000, 3000).select("d, c, b, a").to_parquet(str(tmp_path / "part-2.parquet"))
    table.select("[a, b, c, d] AS embedding").to_parquet(str(tmp_path / "vectors.parquet"))
    names = ["x.zarr", "x.npy", "x.csv", "part-*.parquet", "vectors.parquet"]
    first, *others = (run(write_job(tmp_path, name, 6, f"job{i}")) for i, name in enumerate(names))
    for other in others:
        np.testing.assert_array_equal(other.labels, first.labels)


def test_a_table_is_converted_again_only_when_it_changes(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    (tmp_path / "job.yaml").write_text(cli("init", tmp_path / "t.csv").stdout)
    assert "Features:" in cli("run", tmp_path / "job.yaml").stderr
    assert "has not changed" in cli("run", tmp_path / "job.yaml", "--force").stderr
    (tmp_path / "t.csv").write_text(CLEAN + "e,3,3\n")
    assert run(tmp_path / "job.yaml").summary["n_rows"] == 5
    assert len(list(tmp_path.glob("runs/job/input-*"))) == 1


def test_export_keeps_order_and_keeps_formulas_as_text(tmp_path):
    ids = ["=1+1", "007", "-5", "@x", 'say "hi", twice', "NA"]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        values = zip(ids, [0, 1, 10, 11, "", 12], [1, 3, 1, 1, 1, 0], "aabbbb", strict=True)
        csv.writer(file).writerows([("who", "x", "w", "kind"), *values])
    settings = {"id_column": "who", "weights": "w", "missing": "skip", "columns": ["x"]}
    job = write_job(tmp_path, "t.csv", input=settings, evaluate={"reference": "kind"})
    done = run(job, "--set", "output.export=csv")
    header, *lines = csv.reader((done.folder / "labels.csv").read_text().splitlines())
    assert header == ["who", "label", "distance"]
    assert [line[0] for line in lines] == ["'=1+1", "007", "-5", "'@x", *ids[4:]]
    assert [int(line[1]) for line in lines] == done.labels.tolist()
    assert [line[2] for line in lines] == ["0.75", "0.25", "0.5", "0.5", "", "1.5"]
    assert done.read("metrics.json")["scores"]["ari"] == 1
    exported = run(job, "--set", "output.export=parquet").folder / "labels.parquet"
    assert [row[0] for row in duckdb.read_parquet(str(exported)).fetchall()] == ids


def test_predict_matches_columns_by_name(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    done = run(write_job(tmp_path, "t.csv"))
    (tmp_path / "new.csv").write_text("n,visites,extra,dépense\n8,1300,5,2\n3,7,5,9\n")
    cli("predict", done.folder, tmp_path / "new.csv", tmp_path / "o.parquet", "--id-column", "n")
    found = duckdb.read_parquet(str(tmp_path / "o.parquet")).select("n, label").fetchall()
    assert found == [(8, done.labels[1]), (3, done.labels[2])]
    (tmp_path / "new.csv").write_text("visites\n7\n")
    said = refusal("predict", done.folder, tmp_path / "new.csv", tmp_path / "o.zarr", code=3)
    assert "no column 'dépense'" in said
    assert not list(tmp_path.glob(".*"))


def test_predict_keeps_the_runs_ids_where_the_table_has_them(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    (tmp_path / "bare.csv").write_text("dépense,visites\n1.5,20\n")
    done = run(write_job(tmp_path, "t.csv", input={"id_column": "client"}))
    for name, start in (("t", "client,label,distance\na,"), ("bare", "id,label,distance\n0,")):
        cli("predict", done.folder, tmp_path / f"{name}.csv", tmp_path / f"{name}-labels.csv")
        assert (tmp_path / f"{name}-labels.csv").read_text().startswith(start)


def test_codes_and_dates_are_left_out_and_many_gaps_are_a_warning(tmp_path):
    rows = "".join(f"94110,2026013{i % 2},{i / 2 if i < 3 else ''}\n" for i in range(6))
    (tmp_path / "t.csv").write_text(f"zip,joined,x\n{rows}")
    done = run(write_job(tmp_path, "t.csv", input={"missing": "skip"}))
    assert done.read("metrics.json")["feature_names"] == ["x"]
    said = " ".join(done.read("manifest.json")["warnings"])
    assert all(words in said for words in ("'zip'", "'joined'", "50% of the rows"))
