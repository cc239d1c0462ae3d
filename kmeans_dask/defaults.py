"""Defaults and choices, stated once for the estimators and for job files. Imports nothing heavy."""

from typing import Final, Literal

Init = Literal["auto", "k-means||", "k-means++", "random"]
Metric = Literal["euclidean", "cosine", "manhattan", "mahalanobis"]
Scale = Literal["none", "standard", "robust"]
Impute = Literal["none", "mean", "median"]
Missing = Literal["error", "skip"]
AbsentChunks = Literal["error", "warn", "fill"]
Encoding = Literal["utf-8", "utf-16", "latin-1", "utf-16-be", "windows-1252"]
Fingerprint = Literal["files", "content"]
Format = Literal[
    "zarr", "npy", "npz", "parquet", "csv", "delta", "iceberg", "geotiff", "netcdf", "h5ad"
]
Kernel = Literal["adaptive", "rbf", "laplacian", "polynomial"]

INIT: Final = "auto"
N_INIT: Final = 1
MAX_ITER: Final = 300
TOL: Final = 1e-4
METRIC: Final = "euclidean"
SCALE: Final = "none"
MISSING: Final = "error"
SEED: Final = 0
KERNEL: Final = "adaptive"
ADAPTIVE_LANDMARKS: Final = 1000
CLASSICAL_LANDMARKS: Final = 300
DEGREE: Final = 3
COEF0: Final = 1.0
MOST_AUTO_CLUSTERS: Final = 20
MOST_CANDIDATES: Final = 200
BATCH_SIZE: Final = 4096
#: A round of mini-batches counts as so many, which is scikit-learn's `max_no_improvement`.
IDLE_BATCHES: Final = 10
#: Bahmani and others (2012) found five rounds of 2k candidates enough for k-means||.
PARALLEL_ROUNDS: Final = 5
OVERSAMPLING: Final = 2
SPILL: Final = "auto"
#: Seconds to wait for a scheduler, or for a cluster that has no workers.
TIMEOUT: Final = 60.0
#: The separator that stands for any run of spaces and tabs.
WHITESPACE: Final = "whitespace"
#: By the values of a job's `output.export`, the ending of the file.
EXPORTS: Final = {"parquet": "parquet", "csv": "csv", "geotiff": "tif", "netcdf": "nc"}
#: Text that a spreadsheet would run, and that a CSV file therefore holds after an apostrophe.
FORMULA: Final = r"^(\s*[-=+@]|[\t\r])"
#: The settings that say how a CSV file is written.
DIALECT: Final = (
    "separator",
    "decimal",
    "thousands",
    "encoding",
    "skip_rows",
    "header",
    "units_rows",
)
EXAMPLES: Final = (
    "blobs",
    "moons",
    "circles",
    "disc-in-ring",
    "raster",
    "digits",
    "photo",
    "eight-points",
)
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

#: Packages whose version can change a result, or what a pickle means.
PACKAGES = (
    "numpy", "scipy", "numba", "zarr", "numcodecs", "dask", "distributed", "pandas", "pyarrow",
)  # fmt: skip
#: Further ones, which decode or write only some formats. Most of them are optional.
READERS = ("xarray", "duckdb", "rasterio", "h5py", "h5netcdf", "cftime")


def export_for(path: str) -> str | None:
    """The export that a file's ending asks for."""
    by_ending = {ending: export for export, ending in EXPORTS.items()} | {"tiff": "geotiff"}
    return by_ending.get(path.rpartition(".")[2].lower())


def map_colours(k: int) -> list[tuple[int, ...]]:
    """After eight clusters the colours return darker, then lighter."""
    base = [tuple(bytes.fromhex(colour[1:])) for colour in COLOURS]
    darker = [tuple(int(value * 0.55) for value in colour) for colour in base]
    lighter = [tuple(int(255 - (255 - value) * 0.45) for value in colour) for colour in base]
    shades = base + darker + lighter
    return [shades[cluster % len(shades)] for cluster in range(k)]
