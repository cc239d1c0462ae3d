"""The loop that every solver runs in: its stopping rule and its momentum."""

import numpy as np
import pytest

from kmeans_dask import HierarchicalKMeans, KernelKMeans, KMeans, MiniBatchKMeans
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators.base import model_of
from kmeans_dask.model.state import FitState, SolverState
from kmeans_dask.solvers.lloyd import SolverStep, StoppingRule, converge
from support import bits_of

X = np.random.default_rng(0).normal(size=(2000, 4))
#: Too many rows for `min_improvement="auto"` to be 0.
LARGE = np.random.default_rng(0).normal(size=(80_000, 40)).astype("f4")
MOVES = [4.0, 2.0, 1.0, 1e-100, 0.0, 1.0]
INERTIAS = [100.0, 50.0, 49.0, 20.0, 10.0, 5.0]


def scripted(stalls_at=None):
    """Return a step function whose iteration i moves feature i of one centre by `MOVES[i]`."""

    def step(state):
        i, centres = state.iteration, state.centres.copy()
        centres[0, i] += MOVES[i]
        return SolverStep(centres, INERTIAS[i], has_stalled=i + 1 == stalls_at)

    return step


@pytest.mark.parametrize(
    ("step", "limits", "last"),
    [
        (scripted(), {}, 5),
        (scripted(), {"max_iter": 1}, 1),
        (scripted(), {"least_shift": 4.0}, 2),
        (scripted(), {"min_improvement": 0.1}, 3),
        (scripted(stalls_at=4), {}, 4),
    ],
)
def test_a_fit_stops_at_the_first_rule_that_holds(step, limits, last):
    state = converge(step, np.zeros((1, 6)), StoppingRule(**{"max_iter": 6} | limits))
    assert state.finished
    assert [entry.inertia for entry in state.history] == INERTIAS[:last]
    assert [entry.shift for entry in state.history] == [move**2 for move in MOVES[:last]]


def stop_reason(model):
    return model_of(model).record.solver_state.stop_reason


def gains(model):
    inertias = np.array([entry.inertia for entry in model.history_])
    return 1 - inertias[1:] / inertias[:-1]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (KMeans(9, init="random", tol=0), "converged"),
        (KMeans(9, init="random", tol=0.01), "tol"),
        (KMeans(9, init="random", min_improvement=0.01), "min_improvement"),
        (KMeans(9, init="random", max_iter=2), "max_iter"),
        (MiniBatchKMeans(9, batch_size=16, tol=0, max_no_improvement=2), "stalled"),
    ],
)
def test_a_fit_says_why_it_stopped(model, reason):
    assert stop_reason(model.fit(X)) == reason


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_min_improvement_cuts_lloyds_iterations_short_at_the_first_small_gain(metric):
    settings = {"n_clusters": 9, "init": X[:9], "metric": metric}
    model = KMeans(**settings, min_improvement=0.005).fit(X)
    assert gains(model)[-1] < 0.005 <= gains(model)[:-1].min()
    assert bits_of(model) == bits_of(KMeans(**settings, max_iter=model.n_iter_).fit(X))


def test_auto_stops_a_large_fit_early_and_lets_a_small_one_converge():
    assert stop_reason(KMeans(100).fit(LARGE)) == "min_improvement"
    assert bits_of(KMeans(30).fit(X)) == bits_of(KMeans(30, min_improvement=0).fit(X))


@pytest.mark.parametrize("settings", [{"init": LARGE[:100]}, {"tol": 1e-5}], ids=["init", "tol"])
def test_auto_leaves_given_centres_and_an_own_tol_to_lloyds_algorithm(settings):
    model = KMeans(100, max_iter=20, **settings).fit(LARGE)
    assert (stop_reason(model), gains(model)[-1] < 3e-4) == ("max_iter", True)
    plain = KMeans(100, init=model.initial_centers_, max_iter=20, min_improvement=0)
    assert bits_of(model) == bits_of(plain.fit(LARGE))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_momentum_saves_iterations_and_never_raises_the_inertia(metric):
    rows = LARGE[:20_000, :3]
    centres = rows[:20] / np.linalg.norm(rows[:20].astype(float), axis=1, keepdims=True)
    quick, plain = (
        KMeans(20, metric=metric, tol=0, min_improvement=least).fit(
            rows, resume=FitState(0, SolverState(centres, centres))
        )
        for least in (1e-9, 0)
    )
    assert gains(quick).min() > -1e-12
    assert quick.history_[14].inertia < plain.history_[24].inertia


@pytest.mark.parametrize("kind", [KMeans, HierarchicalKMeans, KernelKMeans])
def test_a_bad_min_improvement_is_refused(kind):
    for value in (-0.1, 1, np.nan, True, None, "0.1", [0.1]):
        with pytest.raises(SettingError, match="min_improvement must be"):
            kind(3, min_improvement=value).fit(X)
