"""Defaults and choices, stated once for the estimators and for job files. Imports nothing heavy."""

from typing import Final, Literal

Init = Literal["auto", "k-means||", "k-means++", "random"]
Metric = Literal["euclidean", "cosine", "manhattan", "mahalanobis"]
Scale = Literal["none", "standard"]
Missing = Literal["error", "skip"]
AbsentChunks = Literal["error", "warn", "fill"]
Encoding = Literal["utf-8", "utf-16", "latin-1", "utf-16-be", "windows-1252"]
Fingerprint = Literal["files", "content"]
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
SPILL: Final = "auto"
#: Seconds to wait for a scheduler, or for a cluster that has no workers.
TIMEOUT: Final = 60.0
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
