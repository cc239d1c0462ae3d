"""Arrays, frames and other objects that the caller passes, in memory or in Dask."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from kmeans_dask import KMeans, open_points
from kmeans_dask.errors import DataError, SettingError
from support import bits_of, blobs

ROWS = blobs(60, d=3, k=2)[0]
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "c"])
BANDS = xr.DataArray(ROWS.T, dims=("band", "pixel"), coords={"band": ["a", "b", "c"]})


def fitted(X, weights=None, **settings):
    return KMeans(2, random_state=0).fit(open_points(X, weights=weights, **settings))


def declared(blocks, sizes, width=(3,)):
    """A Dask array that claims to have blocks of those sizes."""
    pairs = zip(blocks, sizes, strict=True)
    parts = {("claim", i, *(0 for _ in width)): block for i, (block, _) in enumerate(pairs)}
    return da.Array(parts, "claim", (sizes, *((n,) for n in width)), float)


@pytest.mark.parametrize(
    ("X", "settings", "places"),
    [
        (ROWS, {"feature_dim": -1}, [0, 1, 2]),
        (ROWS.T, {"feature_dim": 0}, [0, 1, 2]),
        (ROWS.T.tolist(), {"feature_dim": -2}, [0, 1, 2]),
        (np.ma.array(ROWS.T), {"feature_dim": 0}, [0, 1, 2]),
        (da.from_array(ROWS.T, (2, 25)), {"feature_dim": 0}, [0, 1, 2]),
        (BANDS, {"feature_dim": "band", "columns": ["c", "a"]}, [2, 0]),
        (BANDS.chunk(pixel=25), {"feature_dim": "band", "columns": ["c", "a"]}, [2, 0]),
        (FRAME.T, {"feature_dim": 0, "columns": ["c", "a"]}, [2, 0]),
        (pd.DataFrame(ROWS), {"columns": [2, 0]}, [2, 0]),
        (FRAME.rename(columns={"b": 1}), {"columns": ["c", "a"]}, [2, 0]),
    ],
)
def test_settings_choose_the_features(X, settings, places):
    assert bits_of(fitted(X, **settings)) == bits_of(fitted(ROWS[:, places]))


@pytest.mark.parametrize("X", [ROWS, da.from_array(ROWS), FRAME, dd.from_pandas(FRAME, 2)])
@pytest.mark.parametrize(
    "settings", [{"array": "v"}, {"feature_dim": "band"}, {"feature_dim": 2}, {"columns": ["z"]}]
)
def test_a_setting_that_cannot_be_honoured_is_refused(X, settings):
    with pytest.raises((SettingError, DataError), match=next(iter(settings))):
        open_points(X, **settings)


@pytest.mark.parametrize(
    ("second", "size"),
    [
        (ROWS[30:], 20),
        (ROWS[30:40], 20),
        (ROWS[30:40], 0),
        (ROWS[30:50, :2], 20),
        (ROWS[30:50].astype(complex), 20),
        (ROWS[30:50, 0], 20),
    ],
)
def test_a_dask_block_that_is_not_as_declared_is_named(second, size):
    X = declared([ROWS[:30], second, ROWS[50:]], (30, size, 10))
    with pytest.raises(DataError, match=r"Block \(1, 0\) of X"):
        fitted(X)
    labels = fitted(ROWS).predict(X)
    with pytest.raises(DataError, match=r"Block \(1, 0\) of X"):
        labels.compute()


def test_a_block_of_weights_is_checked_too():
    weights = declared([np.ones(31), np.ones(29)], (30, 30), width=())
    with pytest.raises(DataError, match=r"Block \(\d,\) of sample_weight"):
        fitted(da.from_array(ROWS, 60), weights)


def test_a_dask_frame_may_have_nullable_and_boolean_columns():
    counts = pd.array([None, *range(59)], "Int64")
    frame = FRAME.assign(n=counts, flag=ROWS[:, 0] > 0, maybe=counts > 5).astype({"a": "Float64"})
    lazy, plain = dd.from_pandas(frame, 3), frame.to_numpy(float, na_value=np.nan)
    found = fitted(lazy, lazy["flag"].astype("Int8") + 1, missing="skip")
    assert bits_of(found) == bits_of(fitted(plain, plain[:, 4] + 1, missing="skip"))
    with pytest.raises(DataError, match="column 'who'"):
        open_points(lazy.assign(who="x"))


def test_partitions_are_matched_by_the_names_of_their_columns():
    parts = [FRAME[:30], FRAME[30:][["c", "b", "a"]]]
    lazy = dd.from_map(lambda i: parts[i], [0, 1], meta=FRAME[:0])
    assert bits_of(fitted(lazy)) == bits_of(fitted(ROWS))


class Annotated:
    """As an AnnData does, it answers every index with another of its kind."""

    shape = (60, 3)

    def __init__(self):
        self.lookups = 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.lookups += 1
        if self.lookups > 100:
            pytest.fail("It is being walked without end.")
        return self


@pytest.mark.parametrize(
    "make", [Annotated, lambda: [Annotated()], object, dict, lambda: iter(ROWS), dask.delayed(list)]
)
def test_an_object_that_is_no_array_is_refused_at_once(make):
    with pytest.raises(DataError, match="is not an array"):
        KMeans(2).fit(make())
    with pytest.raises(DataError, match="is not an array"):
        KMeans(2).fit(ROWS, sample_weight=make())
