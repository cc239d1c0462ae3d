"""The keys of a job file: their types, defaults and meanings, and the rules between them.

The docstring of each key is its description in `kmeans-dask schema` and in docs/jobs.md. A
`_check` function validates one key, and its message is shown after the name of that key. A
section's `mistakes` holds the rules between its keys.
"""

import datetime
import re
import zoneinfo
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from kmeans_dask import defaults, format_of
from kmeans_dask.settings import overridden
from kmeans_pipeline.config.cron import Cron

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Text = Annotated[str, Field(min_length=1)]
ColumnKey = Text | Annotated[int, Field(ge=0)]
Character = Annotated[str, Field(min_length=1, max_length=1)]
Range = Annotated[list[int | float | Text | None], Field(min_length=2, max_length=2)]
Candidates = Annotated[list[Count], Field(min_length=1, max_length=defaults.MOST_CANDIDATES)]
#: The names of the checks that `evaluate.checks` accepts.
Checked = Literal[
    "silhouette", "calinski_harabasz", "davies_bouldin", "inertia", "ari", "nmi", "eigengap",
    "smallest_cluster", "smallest_share", "skipped_share", "drift", "share_drift", "changed_share",
    "n_rows", "row_change", "feature_drift", "inertia_ratio",
]  # fmt: skip
#: Values of `compute.spill` that are surely meant as on or off, and not as the name of a folder.
_SWITCH_WORDS = ("auto", "none", "null", "on", "off", "yes", "no", "true", "false", "0", "1")


def _check_name(value: str) -> str:
    if re.search(r"[/\\\x00-\x1f*?\[]|::", value) or value.startswith(".") or len(value) > 100:
        raise ValueError("should be a plain folder name, without / \\ * ? [ or a leading dot")
    return value


def _check_date(value: str) -> str:
    try:
        return datetime.datetime.fromisoformat(value).date().isoformat()
    except ValueError:
        raise ValueError("should be a date such as 2027-01-31") from None


def _check_separator(value: object) -> object:
    """Turn `tab` into the tab character, and refuse a separator of several characters."""
    value = "\t" if value in ("tab", "\\t") else value
    if isinstance(value, str) and len(value) > 1 and value != defaults.WHITESPACE:
        raise ValueError(f"should be one character, tab or {defaults.WHITESPACE}")
    return value


def _check_cron(value: str) -> str:
    Cron(value)
    return value


def _check_timezone(value: str) -> str:
    try:
        if value != "UTC":
            zoneinfo.ZoneInfo(value)
    except (KeyError, ValueError, OSError):
        raise ValueError("should be a zone such as UTC or Europe/Paris") from None
    return value


def _check_scheduler(value: str) -> str:
    if not re.fullmatch(r"threads|local|(\w+://)?[^/@\s]+:\d+|wss?://[^@\s]+", value):
        raise ValueError("should be threads, local or an address such as tcp://host:8786")
    return value


def _check_spill(value: str) -> str:
    if "://" in value:
        raise ValueError("should be auto, none or a folder on each worker's own disk")
    if value not in ("auto", "none") and value.lower() in _SWITCH_WORDS:
        raise ValueError(f"should be auto, none or a folder, such as ./{value}")
    return value


def _check_size(value: str) -> str:
    if not (size := re.fullmatch(r"(?i)(\d+(?:\.\d+)?(?:e\d+)?) ?([kmgtp]i?)?b?", value)):
        raise ValueError("should be a size such as 4GB")
    if float(size[1]) < (1e-3 if size[2] else 1):
        raise ValueError("should be above zero")
    return value


class Section(pydantic.BaseModel):
    """The base class of a job's sections. A section is immutable, and refuses unknown keys."""

    # Strict, because pydantic otherwise accepts `true` as the integer 1.
    model_config = pydantic.ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def mistakes(self) -> Iterator[str]:
        """Yield a message for each rule between the section's keys that is broken."""
        yield from ()

    @pydantic.model_validator(mode="after")
    def _refuse_first_mistake(self) -> Self:
        if message := next(self.mistakes(), None):
            raise ValueError(message)
        return self


class InputSection(Section):
    """The job's `input`: where the rows are, and how to read them."""

    path: Text | Annotated[list[Text], Field(min_length=1)]
    """The input's path or URL: a file, a folder or a glob, or a list of those."""
    format: defaults.FormatName | None = None
    """The input's format, such as `parquet` or `delta`. By default it is detected."""
    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """The Delta version or Iceberg snapshot id to read. By default, the current one."""
    where: Text | None = None
    """A SQL condition that chooses a table's rows, such as `day > $date - INTERVAL 90 DAY`."""
    select: Annotated[dict[Text, Range], Field(min_length=1)] | None = None
    """Inclusive ranges of a cube's or a raster's coordinates, such as `{x: [500, 900]}`."""
    files_are: defaults.FilesAre | None = None
    """What several rasters are: `tiles`, `bands` or `dates`. By default their grids tell."""
    array: Text | None = None
    """The name of the array to cluster, if the input holds several arrays."""
    feature_dim: Text | int | Annotated[list[Text | int], Field(min_length=1)] | None = None
    """The array dimension that holds the features: a name, a number, or a list of them."""
    columns: Annotated[list[Text], Field(min_length=1)] | None = None
    """The names of the table columns, group variables or raster bands to use as features."""
    id_column: Text | None = None
    """The column or array of row ids, which are written beside the exported labels."""
    weights: Text | None = None
    """The column or array that holds one weight per row."""
    missing: defaults.Missing = defaults.MISSING
    """What to do with a row that has a missing value: `error`, or `skip` to label it -1."""
    nodata: int | float | None = None
    """A number that marks a missing value, if the file declares none. Such rows get label -1."""
    null_values: list[Text] | None = None
    """Tables: text that marks a missing value, such as `["?"]`, besides `NA` and empty cells."""
    absent_chunks: Literal["error", "fill"] = "error"
    """What to do with a Zarr chunk that is not stored: `error`, or `fill` for the fill value."""
    chunk_rows: Literal["auto"] | Count = "auto"
    """The maximum number of rows in one chunk of work, or `auto`."""
    fingerprint: defaults.Fingerprint = "files"
    """How to detect changed input: `files` by size and time or ETag, `content` by all bytes."""
    separator: Annotated[Text | None, BeforeValidator(_check_separator)] = None
    """CSV: the character between cells, `tab` or `whitespace`. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """CSV: the decimal mark. By default a dot."""
    thousands: Character | None = None
    """CSV: the thousands separator."""
    encoding: defaults.Encoding | None = None
    """CSV: `utf-8` (the default), `utf-16`, `utf-16-be`, `windows-1252` or `latin-1`."""
    skip_rows: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """CSV: the number of lines to skip above the header. By default, a title is skipped."""
    header: bool | None = None
    """CSV: whether the first line names the columns."""
    units_rows: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """CSV: the number of lines to skip below the header, such as a line of units."""

    @property
    def paths(self) -> list[str]:
        return self.path if isinstance(self.path, list) else [self.path]

    @property
    def uses_date(self) -> bool:
        return "$date" in (self.where or "")

    @property
    def certain_format(self) -> Any:
        """The input's format, if `format` or the path's ending gives it. Otherwise None.

        A plain folder's format is known only when it is opened. Its keys are checked again then.
        """
        known = format_of(self.path, self.format, may_list=False)
        has_zarr_ending = re.search(r"\.(zarr|zip)", self.paths[0])
        return known if self.format or known.name != "zarr" or has_zarr_ending else None

    def mistakes(self) -> Iterator[str]:
        known = self.certain_format
        keys = ("array", "feature_dim", "select", "files_are", "null_values", *defaults.DIALECT)
        for key in keys:
            if known and getattr(self, key) is not None and key not in known.settings:
                yield f"input.{key} has no meaning for {self.path}. Leave it out"
        if self.columns and len(set(self.columns)) < len(self.columns):
            yield "input.columns names a column twice"


class NystroemSection(Section):
    """The job's `features.nystroem`: the kernel, and the landmark rows that approximate it."""

    kernel: defaults.Kernel = defaults.KERNEL
    """The kernel function: `adaptive`, `rbf`, `laplacian` or `polynomial`."""
    n_components: Literal["auto"] | Count = "auto"
    """The number of landmarks. `auto` is up to 1,000 for the adaptive kernel, else 300."""
    gamma: Literal["auto"] | Annotated[float, Field(gt=0)] = "auto"
    """The coefficient of the rbf, laplacian or polynomial kernel. `auto` sets it from the data."""
    degree: Annotated[int, Field(ge=1, le=100)] = defaults.DEGREE
    """The polynomial kernel's degree."""
    coef0: Annotated[float, Field(ge=0)] = defaults.COEF0
    """The polynomial kernel's constant term."""
    landmarks: Literal["uniform", "kmeans"] | list[list[float]] | None = None
    """Landmarks: `kmeans` (the adaptive kernel's default), `uniform` (the others'), or rows."""

    def mistakes(self) -> Iterator[str]:
        if self.kernel == "adaptive" and self.gamma != "auto":
            yield "the adaptive kernel has no gamma. Leave it out, or use kernel: rbf"


class FeaturesSection(Section):
    """The job's `features`: the transforms that are applied to the rows before clustering."""

    impute: defaults.Impute = "none"
    """Fill missing values: `none`, `mean` or `median`. Missing categories form a new category."""
    log: list[ColumnKey] = []
    """The columns to replace with log(1 + x), by name or by number from 0."""
    one_hot: list[ColumnKey] = []
    """The categorical columns to one-hot encode: each category becomes a column of 0 and 1."""
    scale: defaults.Scale = defaults.SCALE
    """How to scale columns: `none`, `standard` (mean and variance) or `robust` (quartiles)."""
    column_weights: dict[Text, Annotated[float, Field(gt=0)]] = {}
    """Factors that multiply the columns after scaling, such as `{spend: 2}`."""
    pca: Count | None = None
    """The number of principal components to keep."""
    nystroem: NystroemSection | None = None
    """Cluster the rows by their kernel features, to find clusters that are not convex."""

    def mistakes(self) -> Iterator[str]:
        if both := [column for column in self.log if column in self.one_hot]:
            yield f"{both[0]} is under both features.log and features.one_hot. Keep one"


#: The keys of `model` that only some algorithms take, each with the names of those algorithms.
_KEYS_OF_ALGORITHMS = {
    "min_improvement": ("lloyd", "hierarchical"),
    "sample_size": ("lloyd", "hierarchical"),
    "branching": ("hierarchical",),
    "n_probe": ("hierarchical",),
    "size_min": ("balanced",),
    "size_max": ("balanced",),
}


class ModelSection(Section):
    """The job's `model`: the clustering to fit, or the saved model to label with."""

    n_clusters: Count | Candidates | Literal["auto"] | None = None
    """The number of clusters, a list to choose from, or `auto` to choose from 2 to 20."""
    algorithm: Literal["lloyd", "minibatch", "hierarchical", "balanced"] = "lloyd"
    """The k-means algorithm: `lloyd` (exact), `minibatch`, `hierarchical` or `balanced`."""
    metric: defaults.Metric = defaults.METRIC
    """The distance: `euclidean`, `cosine`, `manhattan` or `mahalanobis`."""
    init: Literal[defaults.Init, "previous"] | list[list[float]] = defaults.INIT
    """Initial centres in input units, or `auto`, `k-means++`, `k-means||`, `random`, `previous`."""
    n_init: Count = defaults.N_INIT
    """The number of initialisations to try. The fit with the lowest inertia is kept."""
    max_iter: Count = defaults.MAX_ITER
    """The maximum number of iterations after each initialisation."""
    tol: Annotated[float, Field(ge=0)] = defaults.TOL
    """Stop when the centres' squared moves sum to this fraction of the mean feature variance."""
    min_improvement: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = "auto"
    """Stop when an iteration lowers the inertia by less than this fraction. 0 turns that off."""
    sample_size: Literal["auto"] | Count | Annotated[float, Field(gt=0, le=1)] | None = None
    """Find the centres on a sample: `auto`, rows, or a fraction. Every row is still labelled."""
    batch_size: Count = defaults.BATCH_SIZE
    """`minibatch`: the number of rows in one batch."""
    branching: Literal["auto"] | Annotated[int, Field(ge=2, le=2**31 - 1)] = "auto"
    """`hierarchical`: the maximum number of children of a node. 2 gives a binary tree."""
    n_probe: Literal["auto"] | Count = "auto"
    """`hierarchical`: how many nodes per level are searched to label a row. `auto` is 3 to 16."""
    size_min: Annotated[int, Field(ge=0)] | None = None
    """`balanced`: the minimum rows per cluster. With neither bound, sizes differ by 1 at most."""
    size_max: Annotated[int, Field(ge=1)] | None = None
    """`balanced`: the maximum rows per cluster."""
    previous: Text = "latest"
    """The model whose cluster numbers to keep: `latest` (the published run), `none`, or a path."""
    path: Text | None = None
    """A saved model, run folder or job folder to label with. Nothing is fitted."""

    @property
    def candidates(self) -> list[int]:
        """The values of k that `n_clusters` gives. There are none with `auto` or `path`."""
        k = self.n_clusters
        return k if isinstance(k, list) else [k] if isinstance(k, int) else []

    def mistakes(self) -> Iterator[str]:
        algorithm, k = self.algorithm, self.n_clusters
        for key, owners in _KEYS_OF_ALGORITHMS.items():
            is_default = getattr(self, key) == ModelSection.model_fields[key].default
            if algorithm not in owners and not is_default:
                needed = " or ".join(owners)
                yield f"model.{key} needs algorithm: {needed}. Set that, or leave it out"
        if algorithm != "lloyd" and self.metric == "manhattan":
            yield f"{algorithm} does not support metric: manhattan. Use algorithm: lloyd"
        if isinstance(k, list | str) and algorithm in ("hierarchical", "balanced"):
            yield f"{algorithm} cannot choose k. Give one n_clusters, or use lloyd"
        if algorithm == "hierarchical" and self.init != "auto":
            yield "hierarchical finds its own initial centres. Leave model.init out"
        most = defaults.MOST_AUTO_CLUSTERS if k == "auto" else max(self.candidates, default=0)
        if isinstance(self.sample_size, int) and self.sample_size < most:
            problem = f"model.sample_size is {self.sample_size}, too few rows for {most} clusters"
            yield f"{problem}. Raise it, or set it to auto"
        if self.size_min and self.size_max and self.size_min > self.size_max:
            yield f"size_min is {self.size_min}, above size_max, {self.size_max}"
        if self.path is None and k is None:
            yield "model.n_clusters is required. Add it"
        if isinstance(self.init, list):
            if len(self.init) != k:
                yield f"init has {len(self.init)} centres, but n_clusters is {k}"
            if len(widths := {len(centre) for centre in self.init}) > 1:
                yield f"the centres in init have different lengths: {sorted(widths)}"


class KeepSection(Section):
    """The job's `curate.duplicates.keep`: which of several near rows is kept."""

    max: Text | None = None
    """A column of numbers or times. The row with its highest value is kept."""
    min: Text | None = None
    """A column of numbers or times. The row with its lowest value is kept."""

    def mistakes(self) -> Iterator[str]:
        if bool(self.max) == bool(self.min):
            yield "keep needs one of max and min, such as {max: quality}"


class DuplicatesSection(Section):
    """The job's `curate.duplicates`: how close two rows must be to count as duplicates."""

    threshold: Annotated[float, Field(ge=0)]
    """The largest distance between duplicates. Without `keep`, the earliest row is kept."""
    keep: KeepSection | None = None
    n_probe: Count = 1
    """How many clusters' rows each row is compared with: its own, and then the nearest others."""


class ExcludeSection(Section):
    """The job's `curate.exclude`: other rows, such as a test set, that no kept row may be near."""

    near: Text
    """The path or URL of the other rows, which have the input's features."""
    threshold: Annotated[float, Field(ge=0)]
    """A row within this distance of any of them is marked `excluded`."""


class SampleSection(Section):
    """The job's `curate.sample`: a sample of rows that is spread evenly over the clusters."""

    n_rows: Count
    """The number of rows to draw evenly over the clusters. Removed rows are not drawn."""
    export: bool = False
    """Whether to write the sampled rows and their features to sample.parquet. It adds one scan."""


class CurateSection(Section):
    """The job's `curate`: finding duplicate rows and drawing a sample, from the clusters."""

    duplicates: DuplicatesSection | None = None
    """Find duplicate rows, and add the column `duplicate_of` to the labels and the export."""
    sample: SampleSection | None = None
    """Draw a sample, and add the column `sampled` to the labels and the export."""
    exclude: ExcludeSection | None = None
    export: bool = False
    """Whether to write kept.parquet: the input's rows, less duplicates and excluded rows."""

    @property
    def searches(self) -> list[str]:
        """The keys that are set and that search for near rows, such as "curate.exclude"."""
        return [f"curate.{key}" for key in ("duplicates", "exclude") if getattr(self, key)]

    def mistakes(self) -> Iterator[str]:
        if self.export and not self.searches:
            yield "curate.export needs curate.duplicates or curate.exclude. Add one"


class CheckLimits(Section):
    """The lowest and the highest value that one check in `evaluate.checks` allows."""

    min: float | None = None
    max: float | None = None

    def mistakes(self) -> Iterator[str]:
        if self.min is None and self.max is None:
            yield "a check needs min, max or both"
        if self.min is not None and self.max is not None and self.min > self.max:
            yield f"min is {self.min}, above max, {self.max}"


class EvaluateSection(Section):
    """The job's `evaluate`: known labels to score against, and the checks that a run must pass."""

    reference: Text | None = None
    """The column or array of known labels, from which the scores `ari` and `nmi` are computed."""
    checks: dict[Checked, CheckLimits] = {}
    """Bounds such as `silhouette: {min: 0.3}`. A run outside them exits 4 and is not published."""

    def mistakes(self) -> Iterator[str]:
        if self.reference is None and {"ari", "nmi"} & set(self.checks):
            yield "a check on ari or nmi needs known labels. Set evaluate.reference"


#: The keys of `output` that are also arguments of `export_labels`.
LAYOUT_KEYS = {"partition_by_cluster", "escape_formulas"}


class OutputSection(Section):
    """The job's `output`: which files a run writes, where they go, and how many runs are kept."""

    path: Text = "runs"
    """The folder or URL for results. Runs go into a subfolder that has the job's name."""
    report: bool = True
    """Whether to write report.html."""
    export: Literal["none", "parquet", "csv", "geotiff", "netcdf"] = "none"
    """Also write labels as `geotiff`, `netcdf`, or a `parquet` or `csv` of id, label, distance."""
    carry: list[Text] = []
    """The input's columns or arrays to copy into the exported table."""
    examples: Annotated[list[Text], Field(max_length=10)] = []
    """Columns to show for each cluster's typical rows, in the report and in clusters.csv."""
    partition_by_cluster: bool = False
    """Whether to export the table as a folder with one subfolder, `label=N`, for each cluster."""
    escape_formulas: bool = True
    """Whether a CSV export puts `'` before text that a spreadsheet would run as a formula."""
    n_nearest: Count = 1
    """The number of nearest centres per row. Above 1, it adds `nearest` and `nearest_distance`."""
    keep_last: Count | None = None
    """Keep this many successful runs, this many failed runs, and any pinned or published run."""
    incremental: bool = False
    """With `model.path`: whether to read only the files that are new or changed."""
    metrics_file: Text | None = None
    """A file such as `job.prom`, which every `run` command rewrites with Prometheus metrics."""

    def mistakes(self) -> Iterator[str]:
        for key in ("carry", "partition_by_cluster"):
            if getattr(self, key) and self.export not in ("parquet", "csv"):
                yield f"output.{key} needs export: parquet or csv. Set that"

    @property
    def exported_name(self) -> str | None:
        """The export's file name in the run folder, such as labels.csv. None without an export."""
        return None if self.export == "none" else f"labels.{defaults.EXPORTS[self.export]}"


class ScheduleSection(Section):
    """The job's `schedule`: when it should run. Only `kmeans-dask schedule` uses this section."""

    cron: Annotated[Text, AfterValidator(_check_cron)]
    """When to run the job, as a cron expression of five fields, such as `0 2 * * *`."""
    timezone: Annotated[Text, AfterValidator(_check_timezone)] = "UTC"
    """The time zone of `schedule.cron`, such as `Europe/Paris`."""


#: The options of a cluster that are saved with a run. Any other might hold a secret.
_SAVED_OPTIONS = {
    "account", "cores", "disk", "hosts", "image", "interface", "job_cpu", "job_mem", "memory",
    "local_directory", "log_directory", "n_workers", "namespace", "processes", "python", "queue",
    "remote_python", "resources", "walltime",
}  # fmt: skip


class ClusterSection(Section):
    """The job's `compute.cluster`: a Dask cluster that the job starts, and stops when it ends."""

    kind: Literal["slurm", "pbs", "lsf", "sge", "htcondor", "ssh", "kubernetes"]
    """The system: `slurm`, `pbs`, `lsf`, `sge`, `htcondor`, `ssh` or `kubernetes`."""
    options: Annotated[dict[Text, Any], Field(repr=False)] = {}
    """The arguments of that system's Dask cluster, such as `{cores: 16, memory: 64GB}`."""

    @pydantic.field_serializer("options")
    def _saved_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name in _SAVED_OPTIONS}

    def without_secrets(self, text: str) -> str:
        """Return `text` with … in place of each text among the options that are not saved."""

        def texts(value: Any) -> list[str]:
            if isinstance(value, dict | list):
                items = value.values() if isinstance(value, dict) else value
                return [text for item in items for text in texts(item)]
            return [value] if value and isinstance(value, str) else []

        unsaved = [value for name, value in self.options.items() if name not in _SAVED_OPTIONS]
        for secret in sorted(texts(unsaved), key=len, reverse=True):
            text = text.replace(repr(secret), "…").replace(secret, "…")
        return text


def may_be_secret(key: tuple[str | int, ...]) -> bool:
    """Return whether a job's key lies among the options of a cluster that are not saved."""
    return key[:3] == ("compute", "cluster", "options") and not {*key[3:4]} <= _SAVED_OPTIONS


class ComputeSection(Section):
    """The job's `compute`: where the work runs, and its limits on memory, disk and time."""

    scheduler: Annotated[Text, AfterValidator(_check_scheduler)] = "threads"
    """Where to run: `threads`, `local` (a Dask cluster on this machine) or a scheduler address."""
    cluster: ClusterSection | None = None
    """A cluster for the job to start and stop, in place of `scheduler`."""
    workers: Count | None = None
    """How many threads or workers to use: by default one per core here, or one on a cluster."""
    memory_limit: Annotated[Text, AfterValidator(_check_size)] | None = None
    """The memory limit, such as `4GB`, for the command's own process and for each worker."""
    spill: Annotated[Text, AfterValidator(_check_spill)] = defaults.SPILL
    """Where rows that do not fit in memory are kept: `auto`, `none`, or a folder on each worker."""
    spill_limit: Annotated[Text, AfterValidator(_check_size)] | None = None
    """The disk space for each worker's spill, such as `100GB`. By default, half of what is free."""
    timeout: Annotated[float, Field(gt=0)] = defaults.TIMEOUT
    """The seconds to wait for a scheduler, a worker or a store. After that, the job exits 75."""

    @property
    def is_remote(self) -> bool:
        """Whether the work runs on other machines."""
        return bool(self.cluster) or self.scheduler not in ("threads", "local")

    def limited(self) -> AbstractContextManager[None]:
        """Apply the limits on time, memory and disk to all library calls in a `with` block."""
        keys = {"timeout", "spill_limit", "memory_limit"} | ({"spill"} & self.model_fields_set)
        limits = self.model_dump(include=keys, exclude_none=True)
        return overridden({f"kmeans-dask.{key.replace('_', '-')}": limits[key] for key in limits})

    def mistakes(self) -> Iterator[str]:
        if self.cluster and self.scheduler != "threads":
            yield "compute.cluster starts its own scheduler. Remove compute.scheduler"


class Job(Section):
    """A kmeans-dask job: the complete, validated description of one clustering run."""

    version: Literal[1] = 1
    """The version of the job file format."""
    name: Annotated[Text, AfterValidator(_check_name)] = "job"
    """The name of the folder for this job's runs. By default, the first job file's stem."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = defaults.SEED
    """The seed for every random choice in the job."""
    date: Annotated[Text, AfterValidator(_check_date)] | None = None
    """The value of `$date` in `input.where`. By default, today in `schedule.timezone`."""
    input: InputSection
    features: FeaturesSection = FeaturesSection()
    model: ModelSection
    curate: CurateSection = CurateSection()
    evaluate: EvaluateSection = EvaluateSection()
    output: OutputSection = OutputSection()
    compute: ComputeSection = ComputeSection()
    schedule: ScheduleSection | None = None

    def mistakes(self) -> Iterator[str]:
        model, kernel, n_nearest = self.model, self.features.nystroem, self.output.n_nearest
        if model.path:
            if model != ModelSection(path=model.path) or self.features != FeaturesSection():
                problem = "model.path labels with a saved model, which brings its own settings"
                yield f"{problem}. Remove `features` and the other keys of `model`"
        elif "eigengap" in self.evaluate.checks and (not kernel or kernel.kernel != "adaptive"):
            yield "a check on eigengap needs the adaptive kernel"
        if model.candidates and n_nearest > (k := min(model.candidates)):
            yield f"output.n_nearest is {n_nearest}, but there may be only {k} clusters. Lower it"
        if kernel and model.metric != "euclidean":
            yield f"a kernel sets the distance itself. Remove metric: {model.metric}"
        if kernel and model.algorithm != "lloyd":
            yield f"a kernel does not work with {model.algorithm}. Use algorithm: lloyd"
        if kernel and self.curate.searches:
            yield f"a kernel makes distinct rows look alike. Remove {self.curate.searches[0]}"
        if model.algorithm == "balanced" and self.input.weights:
            yield "balanced counts rows, and not their weights. Remove input.weights"
        if self.output.incremental:
            if not model.path:
                yield "output.incremental needs model.path, because a fit reads every row"
            if self.curate != CurateSection():
                yield "curate compares rows across files. Remove it, or output.incremental"
            if (known := self.input.certain_format) and not known.has_shards:
                yield "output.incremental needs a table or .npy files. Remove it"

    def with_keys(self, section: str, **keys: object) -> Self:
        """Return a copy with other values for some keys of one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @property
    def exports_sample(self) -> bool:
        """Whether a run of this job writes sample.parquet."""
        return bool(self.curate.sample and self.curate.sample.export)
