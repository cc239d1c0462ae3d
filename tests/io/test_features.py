"""Which of a table's columns are features without `columns`, and which cells are missing."""

import numpy as np
import pandas as pd
import pytest

from kmeans_dask import KMeans, Prepare, open_points
from kmeans_dask.errors import AmbiguousInputError, DataError, DataWarning
from kmeans_dask.io.tables import text
from support import stored_rows

N = 60
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.integers(1, 4000, (N, 3)) / 16 + 1 / 32, columns=["a", "b", "c"])
SHUFFLED = RANDOM.permutation(N)


@pytest.fixture(params=["csv", "parquet"])
def saved(request, tmp_path):
    """Saves frames with pandas as the files of one table, and gives its folder."""

    def save(*frames):
        for i, frame in enumerate(frames):
            getattr(frame, f"to_{request.param}")(tmp_path / f"{i}.{request.param}", index=False)
        return tmp_path

    return save


def test_a_column_that_starts_empty_is_a_feature(saved, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 20_000)
    frame = pd.DataFrame({"a": np.arange(4200) / 8, "late": np.nan, "note": None, "never": None})
    frame.loc[4150:, ["late", "note"]] = 2.5, "hello"
    with pytest.warns(DataWarning, match="is left out .empty"):
        points = open_points(saved(frame))
    assert points.feature_names == ("a", "late")
    np.testing.assert_array_equal(stored_rows(points), frame[["a", "late"]])


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_first_file_of_one_row_does_not_decide(gap, saved):
    points = open_points(saved(FRAME[:1].assign(b=gap), FRAME[1:]))
    assert points.feature_names == ("a", "b", "c")
    np.testing.assert_array_equal(stored_rows(points)[:, 1], [np.nan, *FRAME.b[1:]])
    with pytest.raises(DataError, match="row 0, column 'b'"):
        KMeans(2).fit(points)


def test_numbers_that_only_a_later_file_has_are_an_error(saved):
    folder = saved(FRAME[["a", "b"]], FRAME.assign(note="hello"))
    with pytest.raises(DataError, match=r"1\.\w+ has the column 'c'.*`columns`"):
        open_points(folder)
    assert open_points(folder, columns=["a", "b"]).n_rows == 2 * N


@pytest.mark.parametrize("name", ["key", "index", "Index", "idx", "price_index", "time", "code"])
def test_fractions_are_features_under_any_name(name, saved):
    frame = FRAME.rename(columns={"b": name})
    assert open_points(saved(frame)).feature_names == ("a", name, "c")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("heat_index", SHUFFLED % 9 + 80),
        ("lines_of_code", SHUFFLED % 50 * 37),
        ("days_since_date", SHUFFLED % 30),
        ("room_number", SHUFFLED % 4),
        ("income", RANDOM.integers(20_000, 60_000, N)),
        ("lifetime_value", 10_000.5 + SHUFFLED * 800),
        ("OvertimePay", 10_000 + SHUFFLED % 9 * 5000),
        ("runtime_ms", 10_000 + SHUFFLED % 9 * 5000),
        ("candidate_votes", 10_000 + SHUFFLED % 9 * 5000),
        ("students_per_class", 20.25 + SHUFFLED % 9),
    ],
)
def test_counts_are_features(name, values, saved):
    assert name in open_points(saved(FRAME.assign(**{name: values}))).feature_names


@pytest.mark.filterwarnings("ignore:Column .* is left out")
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("UNIQUE KEY", SHUFFLED * 997 + 5),
        ("CustomerKey", SHUFFLED * 997 + 5),
        ("Row No.", SHUFFLED + 1),
        ("ZIP CODE", np.where(SHUFFLED % 7, 20003 + SHUFFLED % 5, np.nan)),
        ("PostalCode", 20003 + SHUFFLED % 5),
        ("joined", np.where(SHUFFLED % 7, 20260101 + SHUFFLED % 5, np.nan)),
    ],
)
def test_ids_and_codes_are_left_out(name, values, saved):
    assert open_points(saved(FRAME.assign(**{name: values}))).feature_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("labels", SHUFFLED % 3),
        ("Cluster", SHUFFLED % 3 * 1.0),
        ("date", 45_000 + SHUFFLED % 9),
        ("OrderDate", 45_000.25 + SHUFFLED % 9),
        ("created_at", 1_700_000_000 + SHUFFLED % 9),
        ("eventTimestamp", 1_700_000_000 + SHUFFLED % 9),
        ("datetime", 45_000 + SHUFFLED % 9),
        ("BIRTHDATE", 35_000 + SHUFFLED % 9),
        ("key", SHUFFLED % 12),
        ("InvoiceNo", 536_365 + SHUFFLED % 9),
        ("age", SHUFFLED + 18),
        ("member", SHUFFLED * 2),
        ("hour", [f"{hour % 24:02}" for hour in SHUFFLED]),
        ("place", [[1.5, 2.5]] * N),
        ("box", [[1.5, 2.5, 3, 4]] * N),
    ],
)
def test_a_column_that_may_be_no_feature_is_asked_about(name, values, saved):
    folder = saved(FRAME.assign(**{name: values}))
    with pytest.raises(AmbiguousInputError, match=f"'{name}'.*`columns`") as caught:
        open_points(folder)
    assert f"'{name}'" in caught.value.reason  # `init` writes it as a comment.
    assert open_points(folder, **caught.value.suggestion).feature_names == ("a", "b", "c")


def test_two_columns_of_vectors_are_asked_about(saved):
    frame = pd.DataFrame({"title": [[1.5, 2.5]] * 3, "body": [[1.5, 2.5, 3.5]] * 3})
    with pytest.raises(AmbiguousInputError, match=r"'title', 'body'.*`columns`"):
        open_points(saved(frame))


def test_the_only_column_is_the_feature(saved):
    assert open_points(saved(pd.DataFrame({"a": range(1, 11)}))).n_rows == 10


@pytest.mark.parametrize("marker", ["?", "*", "$null$", "not measured"])
@pytest.mark.parametrize("n_missing", [1, 40])
def test_null_values_are_suggested_and_read(marker, n_missing, saved):
    expected = FRAME.assign(b=FRAME.b.mask(n_missing > SHUFFLED))
    folder = saved(FRAME.assign(b=FRAME.b.astype(str).mask(n_missing > SHUFFLED, f" {marker}")))
    with pytest.raises(DataError, match=r"column 'b'.*null_values") as caught:
        stored_rows(open_points(folder))
    assert f'null_values: ["{marker}"]' in str(caught.value)
    np.testing.assert_array_equal(stored_rows(open_points(folder, null_values=[marker])), expected)


def test_a_number_among_the_null_values_matches_in_any_spelling(saved):
    folder = saved(pd.DataFrame({"a": [-999.0, 0.5], "b": [7, -999], "c": ["-999.00", "1.5"]}))
    found = stored_rows(open_points(folder, null_values=["-999"]))
    np.testing.assert_array_equal(found, [[np.nan, 7, np.nan], [0.5, np.nan, 1.5]])


def test_null_values_hold_in_vectors(saved):
    folder = saved(pd.DataFrame({"v": ["[1, 2]", "?", "[3, ?]", "[5, 6]"]}))
    found = stored_rows(open_points(folder, null_values=["?"]))
    np.testing.assert_array_equal(found, [[1, 2], [np.nan] * 2, [3, np.nan], [5, 6]])


def test_null_values_hold_in_categories_and_not_in_ids(saved):
    frame = pd.DataFrame({"who": ["?", "b", "c"], "x": [0.5, 1, 2], "kind": ["NA", "?", "p"]})
    settings = {"categories": ["kind"], "keep_gaps": True, "id_column": "who"}
    points = open_points(saved(frame), null_values=["?"], **settings)
    model = KMeans(1, prepare=Prepare(impute="mean", one_hot=["kind"])).fit(points)
    assert list(model.center_names_) == ["x", "kind=NA", "kind=p", "kind=(missing)"]
    assert points.dataset.ids.reader()(slice(0, 3)).to_pylist() == ["?", "b", "c"]


def test_null_values_hold_in_the_weights_and_known_labels(saved):
    folder = saved(pd.DataFrame({"x": [0.5, 1.5], "w": ["?", "2"], "kind": ["p", "?"]}))
    points = open_points(folder, weights="w", reference="kind", null_values=["?"])
    for role, expected in (("weights", [True, False]), ("reference", [False, True])):
        values = points.dataset.sources[role].read((slice(0, 2),))
        assert np.isnan(values).ravel().tolist() == expected
