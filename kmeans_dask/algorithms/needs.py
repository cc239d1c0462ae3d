"""The memory that centres take."""

from kmeans_dask.runtime.memory import Load, Need

#: Arrays the size of the centres: a device's forms of them, this iteration's and the last's, and
#: those through which the next are found.
_COPIES_OF_CENTRES = 6
#: A model holds its centres as they began, as they ended, and in the input's units.
_COPIES_IN_MODEL = 3
#: Sums of float32 rows take two or three limbs, and those of scaled rows three.
USUAL_LIMBS = 3


def centres_need(n_clusters: int, load: Load, n_limbs: int = 0) -> Need:
    """Each thread holds sums in its tally and as its result, and they merge into one more."""
    copies = _COPIES_OF_CENTRES + n_limbs * (2 * load.threads + 1)
    purpose = f"Working with {n_clusters:,} centres of {load.n_features:,} features"
    return Need(8 * n_clusters * (load.n_features + 1) * copies, purpose, "ask for fewer clusters")


def model_bytes(n_clusters: int, n_features: int) -> int:
    return 8 * n_clusters * n_features * _COPIES_IN_MODEL
