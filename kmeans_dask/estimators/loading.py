"""The module from which `kmeans_dask` exports `load_model`."""

from kmeans_dask.estimators.base import load_model as load_model
