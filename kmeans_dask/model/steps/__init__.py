"""Fitted steps. `features/` fits them."""

from kmeans_dask.model.steps.directions import UnitLength
from kmeans_dask.model.steps.embedding import Embedding
from kmeans_dask.model.steps.encoding import Encoding
from kmeans_dask.model.steps.kernel_map import KernelMap
from kmeans_dask.model.steps.linear import Linear
from kmeans_dask.model.steps.logarithm import Logarithm
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.model.steps.whitening import Components, Whitening
from kmeans_dask.runtime.steps import Step

#: By the names under which they are saved.
STEPS: dict[str, type[Step]] = {
    "encoding": Encoding,
    "logarithm": Logarithm,
    "components": Components,
    "scaling": Scaling,
    "unit length": UnitLength,
    "whitening": Whitening,
    "kernel map": KernelMap,
    "embedding": Embedding,
    "linear": Linear,
}
