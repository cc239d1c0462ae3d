"""Every compiled path against the plain NumPy backend, which is the reference."""

import itertools
import math
import os
import pickle
import platform
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from unittest import mock

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_dask.backends import backend_named
from kmeans_dask.backends.cpu import codebook, neighbours
from kmeans_dask.backends.cpu.backend import BoundedAccumulator, FilteredIndex
from kmeans_dask.backends.cpu.codebook import plan_layout
from kmeans_dask.backends.cpu.distances import PAIRS
from kmeans_dask.backends.cpu.filters import (
    float32_filter,
    full_width_filters,
    int8_filter,
    int16_filter,
    pca_filter,
)
from kmeans_dask.backends.cpu.simd import HAS_SHORT_SUMS, TILE_ROWS
from kmeans_dask.backends.cpu.strategies import EXHAUSTIVE, HAMERLY, YINYANG
from kmeans_dask.backends.cpu.tiles import INT8, PCA
from kmeans_dask.backends.reference import distances
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, frozen
from kmeans_dask.backends.reference.sums import ClusterSums, Histogram, plan_splitters, scatter

CPU, PLAIN = backend_named("cpu"), backend_named("numpy")
seeded = settings(max_examples=80)


@st.composite
def problems(draw):
    """Rows and centres with ties, offsets, extreme scales and outliers, in every remainder."""
    n, d, k = draw(st.integers(1, 1200)), draw(st.integers(1, 70)), draw(st.integers(1, 70))
    k = draw(st.sampled_from([k, k, 1 + k % 2, 70 + k]))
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
        if draw(st.integers(0, 5)) == 0:
            rows[::3, -1] = draw(st.sampled_from([-9999, 1e18, -3e38]))
    rows = frozen(rows.astype(dtype))
    return rows, rows[rng.integers(n, size=k)].astype(float), rng


def splitters_for(rows):
    largest = np.frexp(np.append(np.abs(rows).max(axis=0).astype(float), 1))[1]
    return plan_splitters(largest, largest - 200, len(rows))


def any_pca_filter(d, rng):
    """Any orthonormal components must do. Past the features, they are zero."""
    components = np.zeros((15, d))
    axes = np.column_stack([np.ones(d), rng.normal(size=(d, 14))])
    components[: min(d, 15)] = np.linalg.qr(axes)[0].T
    return pca_filter(components)


FILTERS = {
    "float32": lambda d, _: float32_filter(d),
    "int16": lambda d, _: int16_filter(d),
    "int8": lambda d, _: int8_filter(d),
    "pca": any_pca_filter,
}


def layout_with(name, centres, rng, most_groups=None):
    filter_ = FILTERS.get(name, FILTERS["float32"])(centres.shape[1], rng)
    with mock.patch.object(codebook, "_LEAST_GROUP_CYCLES", rng.choice([1, 128])):
        layout = plan_layout(centres, most_groups, False, filter_)
    return replace(layout, is_transposed=name == "transposed")


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        *itertools.product((EXHAUSTIVE, HAMERLY, YINYANG), FILTERS),
        *itertools.product((EXHAUSTIVE, HAMERLY), ["transposed"]),
    ],
)
@settings(max_examples=50)
@given(problem=problems())
def test_a_strategy_follows_the_definition_whatever_it_has_cached(strategy, name, problem):
    rows, centres, rng = problem
    layout = layout_with(name, centres, rng)
    splitters, accumulator = splitters_for(rows), None
    for _ in range(8):
        index = FilteredIndex(CPU, centres, layout)
        if accumulator is None or rng.random() < 0.2:
            may_keep_rows = strategy != EXHAUSTIVE and name != "transposed"
            keeps_rows = may_keep_rows and rng.random() < 0.5
            accumulator = BoundedAccumulator(index, splitters, strategy, keeps_rows)
        else:
            accumulator.restart(index)
        plain = PLAIN.centre_index(centres).accumulator(splitters, keep=False)
        labels = accumulator.assign(rows, UNWEIGHTED)
        np.testing.assert_array_equal(labels, plain.assign(rows, UNWEIGHTED))
        np.testing.assert_array_equal(accumulator.sums.limbs, plain.sums.limbs)
        centres = CPU.means(accumulator.sums, centres)


@pytest.mark.parametrize("name", FILTERS)
@seeded
@given(problem=problems(), count=st.integers(1, 40))
def test_a_filter_gives_the_nearest_few(name, problem, count):
    rows, centres, rng = problem
    index = FilteredIndex(CPU, centres, layout_with(name, centres, rng))
    plain, count = PLAIN.centre_index(centres), min(count, len(centres))
    np.testing.assert_equal(index.nearest_few(rows, count), plain.nearest_few(rows, count))
    np.testing.assert_array_equal(index.nearest(rows), distances.nearest(rows, centres))


def test_few_centres_are_rechecked_when_the_nearest_lie_together():
    # Only compiled code can call an inlined function.
    first_limit = numba.njit(lambda bounds, count: neighbours.first_limit(bounds, count))
    bounds = np.arange(12_000, dtype=np.float32)
    for count in (1, 16, 17, 73, 500):
        assert count <= np.sum(bounds <= first_limit(bounds, count)) <= 3 * count


@pytest.mark.parametrize("count", [17, 73, 500, 1500])
def test_many_nearest_centres_are_exact(count):
    rng = np.random.default_rng(count)
    rows = rng.normal(size=(1600, 12)) + 3 * rng.normal(size=(8, 12))[rng.integers(8, size=1600)]
    assert_same(lambda backend: backend.centre_index(rows[:1500]).nearest_few(rows[1500:], count))


@pytest.mark.parametrize("d", [63, 64, 65, 130, 700])
def test_int8_sums_hold_the_largest_products(d):
    """Equal sizes give the longest codes, and pairs of large values the largest single terms."""
    rng = np.random.default_rng(d)
    signs = rng.choice([-1.0, 1.0], (20, d))
    pairs = np.repeat(np.eye(d)[rng.integers(d // 2, size=10)], 2, axis=1)[:, :d]
    centres = np.vstack([signs, np.ones(d), pairs])
    centres = np.vstack([centres, -centres])
    rows = frozen(np.vstack([centres, centres * 1.5, centres + rng.normal(0, 0.01, centres.shape)]))
    index = FilteredIndex(CPU, centres, layout_with("int8", centres, rng))
    np.testing.assert_array_equal(index.nearest(rows), distances.nearest(rows, centres))


@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_when_the_centres_are_regrouped(seed):
    rng = np.random.default_rng(seed)
    rows = frozen(rng.normal(size=(3000, 70)) + rng.normal(size=(150, 70)).repeat(20, axis=0) / 2)
    index = CPU.centre_index(rng.permutation(rows)[:90], bytes_per_row=1000)
    accumulator, orders = index.accumulator(splitters_for(rows), keep=True), set()
    for _ in range(14):
        labels = accumulator.assign(rows, UNWEIGHTED)
        np.testing.assert_array_equal(labels, distances.nearest(rows, index.centres))
        orders.add(index.layout.ids.tobytes())
        index = index.moved_to(CPU.means(accumulator.sums, index.centres))
        assert accumulator.can_follow(index)
        accumulator.restart(index)
    assert len(orders) > 2


@pytest.mark.skipif(platform.machine() != "aarch64", reason="`make test-arm` runs this")
def test_arm_gets_the_int8_filter():
    assert INT8 in [filter_.kind for filter_ in full_width_filters(64)]


def test_the_cpu_backend_overrides_every_static_method_that_has_compiled_code():
    """It finds them by name, so a renamed function would lose only speed."""
    static = {name for name, found in vars(type(PLAIN)).items() if isinstance(found, staticmethod)}
    assert static - vars(type(CPU)).keys() == {"unit_rows"}


def assert_same(work):
    np.testing.assert_equal(work(CPU), work(PLAIN))


@seeded
@given(problem=problems(), count=st.integers(1, 10), norm=st.sampled_from(["squared", "absolute"]))
def test_distances_have_the_bits_of_the_definition(problem, count, norm):
    rows, centres, _ = problem
    labels, count = distances.nearest(rows, centres, norm), min(count, len(centres))
    np.testing.assert_array_equal(CPU.centre_index(centres, norm).nearest(rows), labels)
    assert_same(lambda backend: backend.costs(rows, centres, norm))
    assert_same(lambda backend: backend.own_costs(rows, centres, labels, norm))
    assert_same(lambda backend: backend.centre_index(centres, norm).nearest_few(rows, count))


@seeded
@given(problem=problems(), weighted=st.booleans())
def test_sums_have_the_bits_of_the_definition(problem, weighted):
    rows, centres, rng = problem
    weights = (
        frozen(rng.pareto(1, len(rows)) * (rng.random(len(rows)) < 0.9)) if weighted else UNWEIGHTED
    )
    labels, terms = rng.integers(len(centres), size=len(rows)), rows.astype(float).ravel()

    def moments(backend):
        found, magnitudes = backend.describe(rows, weights)
        return [s.in_units_of(-40).tolist() for s in vars(found).values()], magnitudes

    def means(backend):
        sums = ClusterSums.zeros(len(centres), splitters_for(rows) * 2**20)
        backend.move_rows(sums, rows, weights, np.full(len(rows), -1), labels)
        backend.move_rows(sums, rows[:9], weights[:9], labels[:9], labels[:9] // 2)
        return sums.limbs, sums.counts, backend.means(sums, centres)

    def histogram(backend):
        found, ends = (
            Histogram.empty((*centres.shape, 5)),
            np.sort([centres, centres[::-1]], axis=0),
        )
        bounds = frozen(np.moveaxis(ends, 0, -1))
        backend.count_values(found, rows, weights.astype(int), labels, bounds, len(rows) % 2 == 0)
        return tuple(found)

    for work in (moments, means, histogram):
        assert_same(work)
    for backend in (CPU, PLAIN):
        assert float(backend.total(terms)) == math.fsum(terms)
        by_label = backend.totals_by_label(terms[: len(rows)], labels, len(centres)).rounded()
        assert by_label.tolist() == [
            math.fsum(terms[: len(rows)][labels == c]) for c in range(len(centres))
        ]


@pytest.mark.parametrize("seed", range(5))
def test_features_and_draws_have_the_bits_of_the_definition(seed):
    rng = np.random.default_rng(seed)
    rows, others, weights = rng.normal(size=(70, 9)), rng.normal(size=(21, 9)), rng.random(70)
    costs, indices = np.sort(rng.random((70, 6)) ** 9), rng.integers(21, size=(70, 6))
    assert_same(lambda backend: backend.products(rows, others))
    assert_same(lambda backend: backend.decay(800 * costs))
    assert_same(lambda backend: backend.signed_log(rows**9))
    assert_same(
        lambda backend: backend.blend(indices, backend.landmark_weights(costs, 0.25), others)
    )
    assert_same(lambda backend: backend.sample_sums(rows, weights, indices[:, 0], 21))

    def greedy(backend, scale):
        gaps = PLAIN.costs(rows, rows[indices[0]])
        least = PLAIN.costs(rows, rows[indices[0, :1]])[:, 0]
        return backend.best_candidates(indices[0], gaps, least, weights * scale, 7), least

    for scale in (1, 0):  # With no weight, no gain shows.
        assert_same(lambda backend, scale=scale: greedy(backend, scale))
    assert_same(lambda backend: backend.uniforms(2**64 - 1 - seed, indices * 2**40))
    for values in (rows, rows.astype("f4"), indices[:7, :5].astype("u1")):
        assert_same(lambda backend, values=values: backend.checksum(values))
    for value in (np.nan, -np.inf, 2e150, 1e150):
        assert CPU.all_usable(np.array([[0, value]])) == (value == 1e150)
        assert_same(lambda backend, value=value: backend.all_usable(np.array([[0, value]])))


@pytest.mark.parametrize("backend", [CPU, PLAIN], ids=["cpu", "numpy"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1e-3), (0, 1e149), (1e-100, 1e-110)])
def test_moments_are_those_of_exact_fractions(backend, offset, scale):
    rng = np.random.default_rng(0)
    values, weights = offset + scale * rng.normal(size=(500, 1)), rng.integers(0, 9, 500) / 4
    first, second = (
        backend.describe(frozen(values[half]), frozen(weights[half]))[0]
        for half in (slice(77), slice(77, None))
    )
    pairs = [(Fraction(w), Fraction(x)) for w, [x] in zip(weights, values, strict=True)]
    mean = sum(w * x for w, x in pairs) / sum(w for w, _ in pairs)
    squares = sum(w * (x - mean) ** 2 for w, x in pairs)
    assert first.plus(second).mean[0] == float(mean)
    assert first.plus(second).squares[0] == pytest.approx(float(squares), rel=1e-8, abs=0)


def test_sums_survive_pickling_with_empty_clusters_and_without_splitters():
    sums = ClusterSums(np.arange(3.0).repeat(8).reshape(3, 2, 4), np.arange(3), np.empty((0, 4)))
    np.testing.assert_equal(tuple(pickle.loads(pickle.dumps(sums))), tuple(sums))


def test_outer_products_add_exactly():
    rows = np.random.default_rng(0).uniform(-1, 1, (9000, 3))
    exact = [
        [float(sum(map(Fraction.__mul__, map(Fraction, a), map(Fraction, b)))) for b in rows.T]
        for a in rows.T
    ]
    assert (scatter(rows[:100]) + scatter(rows[100:])).rounded().tolist() == exact


@pytest.mark.parametrize("d", [1, 2, 40])
@pytest.mark.parametrize("seed", range(3))
def test_distant_groups_are_ruled_out_without_changing_a_label(d, seed):
    """Whole numbers on a line or a plane, so that many rows tie between groups."""
    rng = np.random.default_rng(seed)
    rows = (rng.integers(0, 60, (4000, 2)) @ rng.integers(1, 30, (2, d)) + 10**seed).astype("f4")
    rows[::500] *= 50
    index = CPU.centre_index(rows[rng.choice(len(rows), 1800, replace=False)])
    np.testing.assert_array_equal(index.nearest(rows), distances.nearest(rows, index.centres))
    assert "_centre_gaps" in vars(index)
    assert not {"_centre_gaps", "book"} & vars(pickle.loads(pickle.dumps(index))).keys()


@pytest.mark.parametrize(("rank", "is_pca"), [(100, False), (4, True)])
def test_principal_components_serve_only_where_they_rule_out_most_of_all_the_centres(rank, is_pca):
    rng = np.random.default_rng(0)
    centres = rng.random((30_000, rank)) @ np.linalg.qr(rng.normal(size=(100, rank)))[0].T
    assert (plan_layout(centres, None, False, None).filter.kind == PCA) == is_pca


@seeded
@given(problem=problems(), width=st.integers(1, 5), count=st.integers(1, 20))
def test_a_level_of_a_tree_follows_the_definition(problem, width, count):
    rows, centres, rng = problem
    parents = np.unique(rng.integers(9, size=len(centres)), return_inverse=True)[1].astype("i4")
    probes = rng.random((len(rows), parents.max() + 1)).argsort()[:, :width].astype("i4")
    probes[::4, 1:] = -1
    for wanted in (1, min(count, len(centres))):
        levels = (backend.inverted_lists(centres, parents, width) for backend in (CPU, PLAIN))
        np.testing.assert_array_equal(
            *(np.sort(level.nearest_among(rows, probes, wanted)) for level in levels)
        )


@seeded
@given(problem=problems())
def test_the_first_row_within_a_cost_is_the_definitions(problem):
    rows, others, rng = problem
    stops, costs = rng.integers(len(others) + 1, size=len(rows)), PLAIN.costs(rows, others)
    for most in (0.0, float(rng.choice(costs.ravel())), float(costs.min(axis=1).max())):
        assert_same(lambda backend, most=most: backend.first_within(rows, others, stops, most))


@seeded
@given(
    problem=problems(),
    width=st.sampled_from([1, 2, 15, 16, 17, 32, 33, 64]),
    power=st.sampled_from([0, 0, 0, -70, 70]),
    n_tasks=st.integers(1, 9),
)
def test_relabelling_has_the_bits_of_the_definition(problem, width, power, n_tasks):
    rows, centres, rng = problem
    k, usual = len(centres), float(np.median(np.abs(rows - centres[0])))
    scale = 2.0 ** (power - max(math.frexp(usual)[1], -500))
    labels = distances.nearest(rows, centres)
    labels[::5] = rng.integers(k, size=len(labels[::5]))
    candidates = rng.integers(k, size=(k, width), dtype=np.int32)
    corrections = rng.choice(np.array([0, 0, 0, -0.3, 0.7, np.inf], "f4"), (k, width))
    candidates[:, 0], corrections[:, 0] = np.arange(k), 0
    given = rows, labels, (centres, candidates, corrections, scale), (map, n_tasks)
    assert_same(lambda backend: backend.relabel(*given))


@pytest.mark.parametrize("backend", [CPU, PLAIN], ids=["cpu", "numpy"])
def test_relabelling_among_all_centres_finds_the_nearest_far_from_zero(backend):
    rng = np.random.default_rng(0)
    rows, centres = (1e9 + rng.integers(50, size=(n, 5)) for n in (500, 20))
    candidates, zeros = np.tile(np.arange(20, dtype="i4"), (20, 1)), np.zeros((20, 20), "f4")
    old = rng.integers(20, size=500)
    labels, margins = backend.relabel(rows, old, (centres, candidates, zeros, 0.5), (map, 1))
    costs = distances.costs(rows, centres)
    np.testing.assert_array_equal(labels, costs.argmin(axis=1))
    np.testing.assert_array_equal(margins, np.diff(np.sort(costs))[:, 0] / 4)


@pytest.mark.parametrize("norm", ["squared", "absolute"])
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_own_costs_have_the_bits_of_the_definition_around_the_size_of_a_tile(dtype, norm):
    rng = np.random.default_rng(0)
    for n, d in itertools.product(range(2 * PAIRS + 2), range(1, 2 * PAIRS + 2)):
        rows, centres = (255 * rng.random((n, d))).astype(dtype), 255 * rng.random((3, d))
        given = rows, centres, rng.integers(3, size=n), norm
        np.testing.assert_array_equal(CPU.own_costs(*given), PLAIN.own_costs(*given))


def test_means_of_tiny_values_have_the_bits_of_the_definition():
    rows = np.random.default_rng(0).normal(size=(77, 30)) * 1e-300
    sums = ClusterSums.zeros(1, splitters_for(rows))
    CPU.move_rows(sums, rows, UNWEIGHTED, np.full(77, -1), np.zeros(77))
    assert_same(lambda backend: backend.means(sums, np.zeros((1, 30))))


NEW_SHAPES = """
import numpy as np
from kmeans_dask import KMeans

def use(dtype, d, k, order):
    X = np.asarray(np.random.default_rng(0).random((3000, d)) * 200, dtype, order=order)
    model = KMeans(k, init=X[:k], max_iter=3).fit(X)
    model.predict(X), model.predict(X[:1]), model.transform(X), model.nearest(X, 2)

use("f4", 20, 20, "C")
from kmeans_dask.backends.cpu.compiler import _SharedCache
_SharedCache.load_overload = lambda self, signature, context: print(self, signature)
for shape in [("f8", 2, 2, "F"), ("u1", 300, 200, "C"), ("f2", 64, 1500, "F"), ("i8", 5, 90, "C")]:
    use(*shape)
"""


def test_another_type_layout_or_k_needs_no_other_compiled_code():
    env = os.environ | {"DASK_KMEANS_DASK__DEVICE": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", NEW_SHAPES], env=env, text=True) == ""


def test_sums_are_exact_across_thirty_orders_of_magnitude():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1024, 3)) * 10.0 ** rng.integers(-15, 15, (1024, 3))
    sums = ClusterSums.zeros(1, splitters_for(rows))
    CPU.move_rows(sums, rows, UNWEIGHTED, np.full(1024, -1), np.zeros(1024))
    assert CPU.means(sums, np.zeros((1, 3))).tolist() == [[math.fsum(c) / 1024 for c in rows.T]]


def test_portable_functions_match_numpy():
    rng = np.random.default_rng(0)
    a, b, x = rng.normal(size=(70, 9)), rng.normal(size=(21, 9)), rng.uniform(0, 600, 1000)
    np.testing.assert_allclose(CPU.products(a, b), a @ b.T, atol=1e-13)
    np.testing.assert_allclose(CPU.decay(x), np.exp(-x), rtol=1e-15)
    np.testing.assert_allclose(CPU.signed_log(-np.exp(x - 300)), -np.log1p(np.exp(x - 300)), 1e-15)


FIT = """
import hashlib, numpy as np
from kmeans_dask import KMeans
from kmeans_dask.backends import backend_named
from kmeans_dask.backends.cpu.filters import int8_filter, int16_filter, pca_filter
from kmeans_dask.backends.cpu.codebook import plan_layout
from kmeans_dask.backends.cpu.backend import FilteredIndex
digest = hashlib.sha256()
for d, k in [(3, 5), (21, 9), (5, 150), (49, 70)]:
    X = np.random.default_rng(0).random((3001, d), np.float32)
    model = KMeans(k, init=X[:k], max_iter=8).fit(X)
    digest.update(model.cluster_centers_.tobytes() + model.predict(X).tobytes())
    digest.update(KMeans(k, max_iter=1).fit(X[:700]).initial_centers_.tobytes())
    for filter_ in (int8_filter(d), int16_filter(d), pca_filter(np.eye(15, d))):
        layout = plan_layout(model.cluster_centers_, None, False, filter_)
        index = FilteredIndex(backend_named("cpu"), model.cluster_centers_, layout)
        digest.update(index.nearest(X).tobytes())
signs = np.random.default_rng(0).choice([-1.0, 1.0], (40, 200))  # The longest int8 codes.
layout = plan_layout(signs, None, False, int8_filter(200))
index = FilteredIndex(backend_named("cpu"), signs, layout)
digest.update(index.nearest(np.vstack([signs, -signs])).tobytes())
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
    if features and TILE_ROWS == 4 and HAS_SHORT_SUMS:
        pytest.skip("every other test takes this path here")
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    env["DASK_KMEANS_DASK__DEVICE"] = "cpu"
    exec(FIT, {})
    theirs = subprocess.check_output([sys.executable, "-c", FIT], env=env, text=True)
    assert theirs == capsys.readouterr().out
