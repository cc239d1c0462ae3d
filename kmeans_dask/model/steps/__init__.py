"""Fitted steps. `features/` fits them."""

from kmeans_dask.model.steps.directions import UnitLength
from kmeans_dask.model.steps.embedding import Embedding
from kmeans_dask.model.steps.kernel_map import KernelMap
from kmeans_dask.model.steps.linear import Linear
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.model.steps.whitening import Whitening
from kmeans_dask.runtime.steps import Step

#: By the names under which they are saved.
STEPS: dict[str, type[Step]] = {
    "scaling": Scaling,
    "unit length": UnitLength,
    "whitening": Whitening,
    "kernel map": KernelMap,
    "embedding": Embedding,
    "linear": Linear,
}
