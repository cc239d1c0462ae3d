"""Pairing a new model's clusters with an old one's."""

import numpy as np
import scipy.optimize

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array


def partners_of(
    new: Array, old: Array, weights: Array, places: Array, old_places: Array, device: Device
) -> Array:
    """Each new cluster's old one, or -1, from the labels that both give to a sample.

    Nearness decides where the sample does not.
    """
    gaps = device.costs(places, old_places)
    overlap = np.bincount(new * gaps.shape[1] + old, weights, gaps.size).reshape(gaps.shape)
    gains = overlap / (overlap.sum() or 1) - 1e-7 * np.sqrt(gaps / (gaps.max() or 1))
    partners = np.full(len(gaps), -1)
    found, matched = scipy.optimize.linear_sum_assignment(gains, maximize=True)
    partners[found] = matched
    return partners
