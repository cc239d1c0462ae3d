"""The number of rows in each sample that fitting and scoring draw.

A size depends on the number of clusters and the shape of the input, but never on memory, chunks or
workers, so that results do not either. Changing a size changes results.
"""

#: The rows that a checkpoint's digest covers. Column statistics notice a changed value, but not
#: values that have changed places. A few sampled rows do.
DIGEST_ROWS = 64
#: The rows on which values of a tree's `n_probe` are compared. The trials differ only in the rows
#: that they mislabel, so few rows tell them apart.
PROBE_TRIAL_ROWS = 2048


def _within(wanted: int, most_values: int, n_features: int, fewest: int) -> int:
    """Return `wanted` rows, or fewer to stay within `most_values` values, but at least `fewest`."""
    return max(min(wanted, most_values // n_features), fewest)


# Initialisation

#: With 128 rows, a cluster's mean is off by under a tenth of its standard deviation.
_CORESET_ROWS_PER_CLUSTER = 128
#: A coreset of fewer rows saves no time worth having. This minimum is limited to 64 MB.
_USUAL_CORESET_ROWS, _USUAL_CORESET_VALUES = 2**13, 2**23
#: Wide rows get fewer rows per cluster, down to 8, so that the coreset stays within 128 MB.
_MOST_CORESET_VALUES, _FEWEST_CORESET_ROWS_PER_CLUSTER = 2**24, 8
#: The rough clustering behind a coreset only has to find the far groups, so it is small.
MOST_ROUGH_CENTRES, _ROUGH_ROWS_PER_CENTRE, _EXTRA_ROUGH_ROWS = 32, 32, 1024
#: Rows × features × rounds that k-means++ may take: about half a second.
SEEDING_WORK = 2**29
#: Centres from this many rows each end 0.3 to 1.3% above the inertia of a fit on all rows.
_SAMPLE_ROWS_PER_CLUSTER = 320
#: A sample that one process holds stays within 256 MB. For wide rows that can mean as few as 4 rows
#: per cluster.
MOST_HELD_VALUES, _FEWEST_HELD_ROWS_PER_CLUSTER = 2**25, 4
#: While it stays within 64 MB, the search's sample has 2,048 rows per cluster, or one in 32 of a
#: larger input. Its iterations then take as long as one over all rows, and save several of those.
_GROWN_ROWS_PER_CLUSTER, _ROWS_PER_GROWN_ROW, _MOST_GROWN_VALUES = 2048, 32, 2**23
#: Beside its values, a sampled row has about this many numbers, such as its key and its weight.
_NUMBERS_PER_ROW = 6
#: The search adds its centres on samples of up to a quarter of its largest one, but with at least
#: 32 rows per cluster. Each has four times the rows of the one before, and at least 1,024.
_GROWTH, _FEWEST_SEARCH_ROWS_PER_CLUSTER, FEWEST_SEARCH_ROWS = 4, 32, 1024
#: A cluster's mean has noise in every feature. With fewer rows than one for this many features,
#: that noise holds wide rows in their first cluster, and the inertia ends 1% higher.
_FEATURES_PER_SEARCH_ROW = 4
#: A function given as `init` gets all the rows if they fit in 128 MB.
_MOST_CALLABLE_BYTES = 2**27


def coreset_rows(k: int, n_features: int) -> int:
    """Return the size of the coreset on which initial centres are chosen."""
    for_clusters = _CORESET_ROWS_PER_CLUSTER * k
    wanted = _within(_USUAL_CORESET_ROWS, _USUAL_CORESET_VALUES, n_features, for_clusters)
    return _within(wanted, _MOST_CORESET_VALUES, n_features, _FEWEST_CORESET_ROWS_PER_CLUSTER * k)


def rough_clustering_rows(k: int, n_features: int) -> int:
    """Return the size of the uniform sample that is clustered before a coreset is drawn.

    That rough clustering decides each row's chance of entering the coreset.
    """
    wanted = _ROUGH_ROWS_PER_CENTRE * min(k, MOST_ROUGH_CENTRES) + _EXTRA_ROUGH_ROWS
    return min(wanted, coreset_rows(k, n_features))


def seeding_rows(k: int, n_features: int) -> int:
    """Return the most rows of a sample that k-means++ looks at."""
    return max(4 * k, 2 * SEEDING_WORK // (k * n_features))


def auto_sample_rows(k: int) -> int:
    """Return the size of the sample that `sample_size="auto"` fits on."""
    return max(_SAMPLE_ROWS_PER_CLUSTER * k, _USUAL_CORESET_ROWS)


def search_rows(k: int, n_rows: int, n_features: int, effort: float = 1.0) -> int:
    """Return the size of the largest sample on which `init="auto"` searches for centres."""
    usual = max(_SAMPLE_ROWS_PER_CLUSTER * k, coreset_rows(k, n_features))
    usual = _within(usual, MOST_HELD_VALUES, n_features, _FEWEST_HELD_ROWS_PER_CLUSTER * k)
    wanted = int(effort * max(_GROWN_ROWS_PER_CLUSTER * k, n_rows // _ROWS_PER_GROWN_ROW))
    return _within(wanted, _MOST_GROWN_VALUES, n_features + _NUMBERS_PER_ROW, usual)


def fewest_search_rows(k: int) -> int:
    """Return the size up to which a search uses every row from the start."""
    return max(_FEWEST_SEARCH_ROWS_PER_CLUSTER * k, _GROWTH * FEWEST_SEARCH_ROWS)


def growing_sizes(k: int, n_rows: int, n_features: int) -> list[int]:
    """Return the rising sizes of the samples with which a search on `n_rows` begins.

    The last is `n_rows` itself if that is too few for a smaller sample to do.
    """
    per_cluster = max(n_features // _FEATURES_PER_SEARCH_ROW, _FEWEST_SEARCH_ROWS_PER_CLUSTER)
    size = min(max(n_rows // _GROWTH, per_cluster * k), _SAMPLE_ROWS_PER_CLUSTER * k)
    size = max(size, FEWEST_SEARCH_ROWS)
    sizes = [size if 2 * size <= n_rows else n_rows]
    while sizes[0] >= _GROWTH * FEWEST_SEARCH_ROWS:
        sizes.insert(0, sizes[0] // _GROWTH)
    return sizes


def callable_init_rows(k: int, row_bytes: int) -> int:
    """Return the size of the sample of a stored input that a function given as `init` receives."""
    return max(_MOST_CALLABLE_BYTES // row_bytes, 8 * k)


# Mini-batches

#: With 512 rows per cluster, an iteration's means miss the true ones by about 0.2% of the inertia.
_MINIBATCH_ROWS_PER_CLUSTER, _FEWEST_BATCHES = 512, 8
#: The rows of one iteration stay within 256 MB.
_MOST_MINIBATCH_VALUES = 2**25


def minibatch_rows(k: int, n_features: int, batch_size: int) -> int:
    """Return the size of the sample that one mini-batch iteration draws and cuts into batches."""
    wanted = max(_MINIBATCH_ROWS_PER_CLUSTER * k, _FEWEST_BATCHES * batch_size)
    return _within(wanted, _MOST_MINIBATCH_VALUES, n_features, 2 * batch_size)


# Balanced clusters

#: A min-cost flow over this many rows takes some hundredths of a second.
_FLOW_ROWS, _FLOW_ROWS_PER_CLUSTER = 2**15, 32
#: With fewer boundary rows per cluster, a scan would not halve the error in the clusters' sizes.
_FEWEST_BOUNDARY_ROWS = 128


def flow_rows(k: int) -> int:
    """Return the size of the sample on which a balanced fit solves for its offsets."""
    return max(_FLOW_ROWS, _FLOW_ROWS_PER_CLUSTER * k)


def boundary_rows_per_cluster(k: int) -> int:
    """Return how many boundary rows of each cluster decide a balanced fit's final offsets."""
    return max(_FLOW_ROWS // k, _FEWEST_BOUNDARY_ROWS)


# Scores

#: The mean silhouette of 4,096 rows is accurate to about 0.01, and its time grows with the square
#: of the rows. The sample for scores has 20 rows for each cluster, within these bounds.
_FEWEST_SCORE_ROWS, _MOST_SCORE_ROWS, _SCORE_ROWS_PER_CLUSTER = 4096, 20_000, 20
#: Wide rows get a smaller sample, which stays within 64 MB but still meets every cluster.
_MOST_SCORE_VALUES, _FEWEST_WIDE_ROWS = 2**23, 256
#: This many rows give a mean square to within 1%. Wide rows get fewer, to stay within 8 MB.
_MOST_INPUT_ROWS, _MOST_INPUT_VALUES = 2**16, 2**20


def score_rows(k: int, n_features: int) -> int:
    """Return the size of the sample for the silhouette, for matching clusters and for plots."""
    wanted = min(max(_FEWEST_SCORE_ROWS, _SCORE_ROWS_PER_CLUSTER * k), _MOST_SCORE_ROWS)
    return min(wanted, max(_MOST_SCORE_VALUES // n_features, _FEWEST_WIDE_ROWS, 2 * k))


def input_rows(k: int, n_features: int) -> int:
    """Return the size of the sample for a kernel model's scores that do not use the kernel."""
    return _within(_MOST_INPUT_ROWS, _MOST_INPUT_VALUES, n_features, score_rows(k, n_features))
