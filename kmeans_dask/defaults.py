"""The allowed values and the defaults of settings, which estimators and job files share.

The command line imports this module at start-up, so it must not load a numeric library.
"""

from typing import Final, Literal, get_args

# The allowed values of the settings with these names.
Init = Literal["auto", "k-means||", "k-means++", "random"]
Metric = Literal["euclidean", "cosine", "manhattan", "mahalanobis"]
Scale = Literal["none", "standard", "robust"]
SqlDialect = Literal["duckdb", "postgres", "snowflake", "bigquery", "databricks"]
Impute = Literal["none", "mean", "median"]
Missing = Literal["error", "skip"]
AbsentChunks = Literal["error", "warn", "fill"]
Encoding = Literal["utf-8", "utf-16", "latin-1", "utf-16-be", "windows-1252"]
Fingerprint = Literal["files", "content"]
FormatName = Literal[
    "zarr", "npy", "npz", "parquet", "csv", "jsonl", "arrow", "delta", "iceberg", "geotiff", "vrt",
    "netcdf", "h5ad",
]  # fmt: skip
FilesAre = Literal["tiles", "bands", "dates"]
Kernel = Literal["adaptive", "rbf", "laplacian", "polynomial"]
Example = Literal[
    "blobs", "moons", "circles", "disc-in-ring", "raster", "digits", "photo", "eight-points"
]
DialectSetting = Literal[
    "separator", "decimal", "thousands", "encoding", "skip_rows", "header", "units_rows"
]

INIT: Final = "auto"
N_INIT: Final = 1
#: The defaults of `max_iter` and `tol` are those of scikit-learn's `KMeans`.
MAX_ITER: Final = 300
TOL: Final = 1e-4
METRIC: Final = "euclidean"
SCALE: Final = "none"
MISSING: Final = "error"
#: The default `random_state` is fixed, so that the same call always gives the same result.
SEED: Final = 0
KERNEL: Final = "adaptive"
#: The default numbers of landmarks. A classical kernel gets fewer, because each of its landmarks
#: adds a feature to every row.
ADAPTIVE_LANDMARKS: Final = 1000
CLASSICAL_LANDMARKS: Final = 300
#: The polynomial kernel's defaults are those of scikit-learn.
DEGREE: Final = 3
COEF0: Final = 1.0
#: The largest k that is tried when k is chosen and no candidates are given.
MOST_AUTO_CLUSTERS: Final = 20
#: The largest number of candidates for k that may be given.
MOST_CANDIDATES: Final = 200
#: The default number of rows in a mini-batch.
BATCH_SIZE: Final = 4096
#: The default of `max_no_improvement`, as in scikit-learn. One round of mini-batches that does not
#: improve the inertia counts as this many batches.
IDLE_BATCHES: Final = 10
#: Bahmani and others (2012) found five rounds of 2k candidates enough for k-means||.
PARALLEL_ROUNDS: Final = 5
OVERSAMPLING: Final = 2
SPILL: Final = "auto"
#: The seconds to wait for a scheduler, or for a cluster that has no workers.
TIMEOUT: Final = 60.0
#: The value of `separator` that stands for any run of spaces and tabs.
WHITESPACE: Final = "whitespace"
#: The file extension for each value of a job's `output.export`.
EXPORTS: Final = {"parquet": "parquet", "csv": "csv", "geotiff": "tif", "netcdf": "nc"}
#: Matches text that a spreadsheet would run as a formula. CSV exports put an apostrophe before it.
FORMULA: Final = r"^(\s*[-=+@]|[\t\r])"
#: Matches a plain number, which is not a formula although it may begin with a sign.
NUMBER: Final = r"^[-+]?\d+(\.\d+)?$"
#: The names of the settings that describe the layout of an input CSV file.
DIALECT: Final[tuple[str, ...]] = get_args(DialectSetting)
#: The names of the example data sets that `write_example` can write.
EXAMPLES: Final[tuple[str, ...]] = get_args(Example)
#: Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for their black.
COLOURS: Final = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#f0e442",
    "#666666",
)

#: The packages whose version can change a result, or the meaning of a pickled task.
PACKAGES = (
    "numpy", "scipy", "numba", "zarr", "numcodecs", "dask", "distributed", "pandas", "pyarrow",
)  # fmt: skip
#: Further packages, which read or write only some formats. Most of them are optional.
READERS = ("xarray", "duckdb", "rasterio", "h5py", "h5netcdf", "cftime")


def export_for(path: str) -> str | None:
    """Return the export format that a path's extension stands for, or None if it is unknown."""
    by_ending = {ending: export for export, ending in EXPORTS.items()} | {"tiff": "geotiff"}
    return by_ending.get(path.rpartition(".")[2].lower())


def map_colours(k: int) -> list[tuple[int, ...]]:
    """Return an RGB colour for each of k clusters. After eight they repeat darker, then lighter."""
    base = [tuple(bytes.fromhex(colour[1:])) for colour in COLOURS]
    darker = [tuple(int(value * 0.55) for value in colour) for colour in base]
    lighter = [tuple(int(255 - (255 - value) * 0.45) for value in colour) for colour in base]
    shades = base + darker + lighter
    return [shades[cluster % len(shades)] for cluster in range(k)]
