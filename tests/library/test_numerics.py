"""Every compiled path against the plain float64 definition."""

import math
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_dask.algorithms.euclidean import Euclidean
from kmeans_dask.chunked.opening import sample_points
from kmeans_dask.numerics import definition
from kmeans_dask.numerics.arrays import UNWEIGHTED, frozen
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import all_costs, own_costs
from kmeans_dask.numerics.layout import plan_layout
from kmeans_dask.numerics.medians import two_nearest
from kmeans_dask.numerics.neighbours import nearest_few
from kmeans_dask.numerics.portable import decay, products
from kmeans_dask.numerics.strategies.elkan import Elkan
from kmeans_dask.numerics.strategies.exhaustive import Exhaustive
from kmeans_dask.numerics.strategies.hamerly import Hamerly
from kmeans_dask.numerics.strategies.lanes import Lanes
from kmeans_dask.numerics.strategies.yinyang import Yinyang
from kmeans_dask.numerics.sums import Sums, plan_splitters
from kmeans_dask.numerics.tally import Tally, nearest

seeded = settings(max_examples=80)


@st.composite
def problems(draw):
    """Rows and centres with ties, offsets, extreme scales and outliers, in every remainder."""
    n, d, k = draw(st.integers(1, 1200)), draw(st.integers(1, 70)), draw(st.integers(1, 70))
    k = draw(st.sampled_from([k, k, 1 + k % 2]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from([np.float32, np.float64, np.uint8]))
    ties = draw(st.booleans())
    rows = rng.integers(0, 3, (n, d)) if ties else rng.normal(size=(n, d))
    rows = rows + 4 * rng.integers(0, 4, (n, 1))
    if dtype == np.uint8:
        rows = np.clip(rows * 10, 0, 255)
    else:
        powers = [0, 0, -14, -120, 90] + ([-530, 400] if dtype == np.float64 else [])
        rows = rows + draw(st.sampled_from([0.0, 0.0, 1e5, 1e7]))
        rows[0] *= draw(st.sampled_from([1, 1, 1e3]))
        rows = rows * 2.0 ** draw(st.sampled_from(powers))
        if draw(st.integers(0, 5)) == 0:
            rows[-1, 0] = 1e35
    rows = frozen(rows.astype(dtype))
    return rows, rows[rng.integers(n, size=k)].astype(float), rng


def splitters_for(rows):
    largest = np.frexp(np.append(np.abs(rows).max(axis=0).astype(float), 1))[1]
    return plan_splitters(largest, largest - 200, len(rows))


@pytest.mark.parametrize(
    ("strategy", "pairs"),
    [(Lanes, False)]
    + [(s, p) for s in (Exhaustive, Elkan, Hamerly, Yinyang) for p in (False, True)],
)
@seeded
@given(problem=problems())
def test_a_strategy_follows_the_definition_whatever_it_has_cached(strategy, pairs, problem):
    rows, centres, rng = problem
    layout = plan_layout(centres, pairs=pairs, group_work=rng.choice([1, 128]))
    cuts = splitters_for(rows)
    chunks, tally = [SimpleNamespace(rows=rows, weights=UNWEIGHTED)], None
    for _ in range(5):
        book, expected = Codebook(centres, layout), definition.nearest(rows, centres)
        if tally is None or rng.random() < 0.2:
            tally = Tally(book, cuts, strategy, keep=True)
        [(_, labels)] = tally.update(book, chunks)
        np.testing.assert_array_equal(labels, expected)
        fresh = Sums.zeros(len(centres), cuts)
        fresh.move(rows, UNWEIGHTED, np.full(len(rows), -1), expected)
        np.testing.assert_array_equal(tally.sums.limbs, fresh.limbs)
        centres = fresh.means(centres)


@seeded
@given(problem=problems(), count=st.integers(1, 10))
def test_direct_distances_have_the_bits_of_the_definition(problem, count):
    rows, centres, _ = problem
    costs, book = definition.costs(rows, centres), Codebook(centres)
    np.testing.assert_array_equal(all_costs(rows, centres), costs)
    np.testing.assert_array_equal(own_costs(rows, centres, nearest(rows, book)), costs.min(axis=1))
    order = np.argsort(costs, axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(nearest_few(rows, book, order.shape[1])[0], order)
    expected = definition.nearest(rows, centres, manhattan=True)
    np.testing.assert_array_equal(two_nearest(rows, centres)[0], expected)


@pytest.mark.parametrize("d", [1, 2, 40])
@pytest.mark.parametrize("seed", range(3))
def test_distant_groups_are_ruled_out_without_changing_a_label(d, seed):
    """Whole numbers on a line or a plane, so that many rows tie between groups."""
    rng = np.random.default_rng(seed)
    rows = (rng.integers(0, 60, (4000, 2)) @ rng.integers(1, 30, (2, d)) + 10**seed).astype("f4")
    rows[::500] *= 50
    book = Codebook(rows[rng.choice(len(rows), 1800, replace=False)])
    np.testing.assert_array_equal(nearest(rows, book), definition.nearest(rows, book.centres))
    assert "elkan" in book.memo


def test_regrouping_the_centres_that_stand_still_changes_no_result():
    rng = np.random.default_rng(0)
    rows = (
        rng.normal(size=(3000, 400)) + rng.normal(0, 0.25, (200, 400))[rng.integers(200, size=3000)]
    )
    centres = rows[:128]
    with sample_points(rows, np.ones(len(rows)), len(centres)) as points:
        passes, layouts = Euclidean().passes(points, centres), set()
        for _ in range(8):
            labels = definition.nearest(rows, centres)
            centres = passes.update(centres).centres
            means = [rows[labels == c].mean(axis=0) for c in range(len(centres))]
            np.testing.assert_allclose(centres, means, atol=1e-12)
            layouts.add(passes.layout.token)
    assert len(layouts) > 1


def test_sums_are_exact_across_thirty_orders_of_magnitude():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1024, 3)) * 10.0 ** rng.integers(-15, 15, (1024, 3))
    sums = Sums.zeros(1, splitters_for(rows))
    sums.move(rows, UNWEIGHTED, np.full(1024, -1), np.zeros(1024))
    assert sums.means(np.zeros((1, 3))).tolist() == [[math.fsum(c) / 1024 for c in rows.T]]


def test_portable_functions_match_numpy():
    rng = np.random.default_rng(0)
    a, b, x = rng.normal(size=(70, 9)), rng.normal(size=(21, 9)), rng.uniform(0, 600, 1000)
    np.testing.assert_allclose(products(a, b), a @ b.T, atol=1e-13)
    np.testing.assert_allclose(decay(x), np.exp(-x), rtol=1e-15)


FIT = """
import hashlib, numpy as np
from kmeans_dask import KMeans
digest = hashlib.sha256()
for d, k in [(3, 5), (21, 9), (5, 150), (49, 70)]:
    X = np.random.default_rng(0).random((3001, d), np.float32)
    model = KMeans(k, init=X[:k], max_iter=8).fit(X)
    digest.update(model.cluster_centers_.tobytes() + model.predict(X).tobytes())
print(digest.hexdigest())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")], ids=["avx2", "generic"]
)
def test_other_processors_give_the_same_bytes(name, features, capsys):
    from llvmlite.binding import get_host_cpu_features

    if not all(get_host_cpu_features()[f[1:]] for f in features.split(",") if f):
        pytest.skip("this processor lacks AVX2")
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    exec(FIT, {})
    theirs = subprocess.check_output([sys.executable, "-c", FIT], env=env, text=True)
    assert theirs == capsys.readouterr().out
