"""The keys of a job file: their types, defaults and meanings, and the rules between them.

The docstring of each key is its description in `kmeans-dask schema` and in docs/jobs.md. A
validator's message that begins with "should" is shown after the name of its key.
"""

import datetime
import re
import zoneinfo
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from kmeans_dask import defaults, format_of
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


class Section(BaseModel):
    """The base class of a job's sections. A section is immutable, and refuses unknown keys."""

    # Strict, because pydantic otherwise accepts `true` as the integer 1.
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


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
    separator: Text | None = None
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

    @field_validator("separator", mode="before")
    @classmethod
    def _check_separator(cls, value: object) -> object:
        """Turn `tab` into the tab character, and refuse a separator of several characters."""
        value = "\t" if value in ("tab", "\\t") else value
        if isinstance(value, str) and len(value) > 1 and value != defaults.WHITESPACE:
            raise ValueError(f"should be one character, tab or {defaults.WHITESPACE}")
        return value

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
        is_certain = (
            self.format or known.name != "zarr" or re.search(r"\.(zarr|zip)", self.paths[0])
        )
        return known if is_certain else None

    @model_validator(mode="after")
    def _check_keys_for_format(self) -> Self:
        """Refuse repeated columns, and keys that the input's format does not use."""
        known = self.certain_format
        keys = ("array", "feature_dim", "select", "files_are", "null_values", *defaults.DIALECT)
        for key in keys if known else ():
            if getattr(self, key) is not None and key not in known.settings:
                raise ValueError(f"input.{key} has no meaning for {self.path}. Leave it out")
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise ValueError("input.columns names a column twice")
        return self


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

    @model_validator(mode="after")
    def _check_gamma(self) -> Self:
        if self.kernel == "adaptive" and self.gamma != "auto":
            raise ValueError("the adaptive kernel has no gamma. Leave it out, or use kernel: rbf")
        return self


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

    @model_validator(mode="after")
    def _check_log_and_one_hot(self) -> Self:
        if both := [column for column in self.log if column in self.one_hot]:
            raise ValueError(f"{both[0]} is under both features.log and features.one_hot. Keep one")
        return self


#: The keys of `model` that only some algorithms take, each with the names of those algorithms.
KEYS_OF_ALGORITHMS = {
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

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        """Refuse keys and values that the chosen algorithm does not support."""
        algorithm = self.algorithm
        for key, owners in KEYS_OF_ALGORITHMS.items():
            if (
                algorithm not in owners
                and getattr(self, key) != ModelSection.model_fields[key].default
            ):
                needed = " or ".join(owners)
                raise ValueError(
                    f"model.{key} needs algorithm: {needed}. Set that, or leave it out"
                )
        if algorithm != "lloyd" and self.metric == "manhattan":
            raise ValueError(
                f"{algorithm} does not support metric: manhattan. Use algorithm: lloyd"
            )
        chooses_k = isinstance(self.n_clusters, list) or self.n_clusters == "auto"
        if chooses_k and algorithm in ("hierarchical", "balanced"):
            raise ValueError(f"{algorithm} cannot choose k. Give one n_clusters, or use lloyd")
        if algorithm == "hierarchical" and self.init != "auto":
            raise ValueError("hierarchical finds its own initial centres. Leave model.init out")
        most = defaults.MOST_AUTO_CLUSTERS if self.n_clusters == "auto" else self.n_clusters or 0
        most = max(most) if isinstance(most, list) else most
        if isinstance(self.sample_size, int) and self.sample_size < most:
            raise ValueError(
                f"model.sample_size is {self.sample_size}, too few rows for {most} clusters. "
                "Raise it, or set it to auto"
            )
        if self.size_min and self.size_max and self.size_min > self.size_max:
            raise ValueError(f"size_min is {self.size_min}, above size_max, {self.size_max}")
        return self

    @model_validator(mode="after")
    def _check_n_clusters(self) -> Self:
        """Require `n_clusters` for a fit, and check the shape of any centres listed in `init`."""
        if self.path is None and self.n_clusters is None:
            raise ValueError("model.n_clusters is required. Add it")
        if isinstance(self.init, list):
            if (n_centres := len(self.init)) != self.n_clusters:
                raise ValueError(
                    f"init has {n_centres} centres, but n_clusters is {self.n_clusters}"
                )
            if len(widths := {len(centre) for centre in self.init}) > 1:
                raise ValueError(f"the centres in init have different lengths: {sorted(widths)}")
        return self


class KeepSection(Section):
    """The job's `curate.duplicates.keep`: which of several near rows is kept."""

    max: Text | None = None
    """A column of numbers or times. The row with its highest value is kept."""
    min: Text | None = None
    """A column of numbers or times. The row with its lowest value is kept."""

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if bool(self.max) == bool(self.min):
            raise ValueError("keep needs one of max and min, such as {max: quality}")
        return self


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

    @model_validator(mode="after")
    def _check_export(self) -> Self:
        if self.export and not self.searches:
            raise ValueError("curate.export needs curate.duplicates or curate.exclude. Add one")
        return self


class CheckLimits(Section):
    """The lowest and the highest value that one check in `evaluate.checks` allows."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a check needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min is {self.min}, above max, {self.max}")
        return self


class EvaluateSection(Section):
    """The job's `evaluate`: known labels to score against, and the checks that a run must pass."""

    reference: Text | None = None
    """The column or array of known labels, from which the scores `ari` and `nmi` are computed."""
    checks: dict[Checked, CheckLimits] = {}
    """Bounds such as `silhouette: {min: 0.3}`. A run outside them exits 4 and is not published."""

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.reference is None and {"ari", "nmi"} & set(self.checks):
            raise ValueError("a check on ari or nmi needs known labels. Set evaluate.reference")
        return self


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

    @model_validator(mode="after")
    def _check_table_keys(self) -> Self:
        for key in ("carry", "partition_by_cluster"):
            if getattr(self, key) and self.export not in ("parquet", "csv"):
                raise ValueError(f"output.{key} needs export: parquet or csv. Set that")
        return self

    @property
    def exported_name(self) -> str | None:
        """The export's file name in the run folder, such as labels.csv. None without an export."""
        return None if self.export == "none" else f"labels.{defaults.EXPORTS[self.export]}"


class ScheduleSection(Section):
    """The job's `schedule`: when it should run. Only `kmeans-dask schedule` uses this section."""

    cron: Text
    """When to run the job, as a cron expression of five fields, such as `0 2 * * *`."""
    timezone: Text = "UTC"
    """The time zone of `schedule.cron`, such as `Europe/Paris`."""

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, value: str) -> str:
        Cron.parse(value)
        return value

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, value: str) -> str:
        try:
            if value != "UTC":
                zoneinfo.ZoneInfo(value)
        except (KeyError, ValueError, OSError):
            raise ValueError("should be a zone such as UTC or Europe/Paris") from None
        return value


#: Values of `compute.spill` that are surely meant as on or off, and not as the name of a folder.
_SWITCH_WORDS = ("auto", "none", "null", "on", "off", "yes", "no", "true", "false", "0", "1")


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

    @field_serializer("options")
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

    scheduler: Text = "threads"
    """Where to run: `threads`, `local` (a Dask cluster on this machine) or a scheduler address."""
    cluster: ClusterSection | None = None
    """A cluster for the job to start and stop, in place of `scheduler`."""
    workers: Count | None = None
    """How many threads or workers to use: by default one per core here, or one on a cluster."""
    memory_limit: Text | None = None
    """The memory limit, such as `4GB`, for the command's own process and for each worker."""
    spill: Text = defaults.SPILL
    """Where rows that do not fit in memory are kept: `auto`, `none`, or a folder on each worker."""
    spill_limit: Text | None = None
    """The disk space for each worker's spill, such as `100GB`. By default, half of what is free."""
    timeout: Annotated[float, Field(gt=0)] = defaults.TIMEOUT
    """The seconds to wait for a scheduler, a worker or a store. After that, the job exits 75."""

    @property
    def is_remote(self) -> bool:
        """Whether the work runs on other machines."""
        return bool(self.cluster) or self.scheduler not in ("threads", "local")

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.cluster and self.scheduler != "threads":
            raise ValueError("compute.cluster starts its own scheduler. Remove compute.scheduler")
        return self

    @field_validator("scheduler")
    @classmethod
    def _check_scheduler(cls, value: str) -> str:
        if not re.fullmatch(r"threads|local|(\w+://)?[^/@\s]+:\d+|wss?://[^@\s]+", value):
            raise ValueError("should be threads, local or an address such as tcp://host:8786")
        return value

    @field_validator("spill")
    @classmethod
    def _check_spill(cls, value: str) -> str:
        if "://" in value:
            raise ValueError("should be auto, none or a folder on each worker's own disk")
        if value not in ("auto", "none") and value.lower() in _SWITCH_WORDS:
            raise ValueError(f"should be auto, none or a folder, such as ./{value}")
        return value

    @field_validator("memory_limit", "spill_limit")
    @classmethod
    def _check_size(cls, value: str | None) -> str | None:
        size = value and re.fullmatch(r"(?i)(\d+(?:\.\d+)?(?:e\d+)?) ?([kmgtp]i?)?b?", value)
        if value and not size:
            raise ValueError("should be a size such as 4GB")
        if size and float(size[1]) < (1e-3 if size[2] else 1):
            raise ValueError("should be above zero")
        return value


class Job(Section):
    """A kmeans-dask job: the complete, validated description of one clustering run."""

    version: Literal[1] = 1
    """The version of the job file format."""
    name: Text = "job"
    """The name of the folder for this job's runs. By default, the first job file's stem."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = defaults.SEED
    """The seed for every random choice in the job."""
    date: Text | None = None
    """The value of `$date` in `input.where`. By default, today in `schedule.timezone`."""
    input: InputSection
    features: FeaturesSection = FeaturesSection()
    model: ModelSection
    curate: CurateSection = CurateSection()
    evaluate: EvaluateSection = EvaluateSection()
    output: OutputSection = OutputSection()
    compute: ComputeSection = ComputeSection()
    schedule: ScheduleSection | None = None

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        """Refuse keys of different sections that cannot be used together."""
        model, kernel = self.model, self.features.nystroem
        if model.path:
            if model != ModelSection(path=model.path) or self.features != FeaturesSection():
                raise ValueError(
                    "model.path labels with a saved model, which brings its own settings. "
                    "Remove `features` and the other keys of `model`"
                )
        elif "eigengap" in self.evaluate.checks and (not kernel or kernel.kernel != "adaptive"):
            raise ValueError("a check on eigengap needs the adaptive kernel")
        fewest = min(model.n_clusters) if isinstance(model.n_clusters, list) else model.n_clusters
        if isinstance(fewest, int) and self.output.n_nearest > fewest:
            raise ValueError(
                f"output.n_nearest is {self.output.n_nearest}, but there may be only {fewest} "
                "clusters. Lower it"
            )
        if kernel and model.metric != "euclidean":
            raise ValueError(f"a kernel sets the distance itself. Remove metric: {model.metric}")
        if kernel and model.algorithm != "lloyd":
            raise ValueError(f"a kernel does not work with {model.algorithm}. Use algorithm: lloyd")
        for key in self.curate.searches if kernel else ():
            raise ValueError(f"a kernel makes distinct rows look alike. Remove {key}")
        if model.algorithm == "balanced" and self.input.weights:
            raise ValueError("balanced counts rows, and not their weights. Remove input.weights")
        return self

    @model_validator(mode="after")
    def _check_incremental(self) -> Self:
        """Refuse `output.incremental` for a job that has to read every row in each run."""
        if not self.output.incremental:
            return self
        if not self.model.path:
            raise ValueError("output.incremental needs model.path, because a fit reads every row")
        if self.curate != CurateSection():
            raise ValueError("curate compares rows across files. Remove it, or output.incremental")
        if (known := self.input.certain_format) and not known.has_shards:
            raise ValueError("output.incremental needs a table or .npy files. Remove it")
        return self

    @field_validator("date")
    @classmethod
    def _check_date(cls, value: str | None) -> str | None:
        try:
            return value and datetime.datetime.fromisoformat(value).date().isoformat()
        except ValueError:
            raise ValueError("should be a date such as 2027-01-31") from None

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        if re.search(r"[/\\\x00-\x1f*?\[]|::", value) or value.startswith(".") or len(value) > 100:
            raise ValueError("should be a plain folder name, without / \\ * ? [ or a leading dot")
        return value

    @property
    def exports_sample(self) -> bool:
        """Whether a run of this job writes sample.parquet."""
        return bool(self.curate.sample and self.curate.sample.export)
