"""The stopping rule of the loop that every solver runs in."""

import numpy as np
import pytest

from kmeans_dask.solvers.lloyd import SolverStep, converge

MOVES = [4.0, 2.0, 1.0, 1e-200, 0.0, 1.0]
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
        (scripted(), {}, 5),  # The move of iteration 4 is not zero, though its square is.
        (scripted(), {"max_iter": 1}, 1),
        (scripted(), {"least_shift": 4.0}, 2),
        (scripted(), {"min_improvement": 0.1}, 3),
        (scripted(stalls_at=4), {}, 4),
    ],
)
def test_a_fit_stops_at_the_first_rule_that_holds(step, limits, last):
    state = converge(step, np.zeros((1, 6)), **{"max_iter": 6} | limits)
    assert state.finished
    assert [entry.inertia for entry in state.history] == INERTIAS[:last]
    assert [entry.shift for entry in state.history] == [move**2 for move in MOVES[:last]]
