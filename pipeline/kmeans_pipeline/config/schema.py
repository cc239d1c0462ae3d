"""What a job may say. Defaults come from the library."""

import re
import zoneinfo
from typing import Annotated, Any, Literal, Self

from dask.utils import parse_bytes
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from kmeans_dask import defaults, format_of
from kmeans_pipeline.config.cron import Cron

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Text = Annotated[str, Field(min_length=1)]
ColumnKey = Text | Annotated[int, Field(ge=0)]
Mark = Annotated[str, Field(min_length=1, max_length=1)]
Candidates = Annotated[list[Count], Field(min_length=1, max_length=defaults.MOST_CANDIDATES)]
Checked = Literal[
    "silhouette", "calinski_harabasz", "davies_bouldin", "inertia", "ari", "nmi", "eigengap",
    "smallest_cluster", "smallest_share", "skipped_share", "drift", "share_drift", "changed_share",
    "n_rows", "row_change", "feature_drift", "inertia_ratio",
]  # fmt: skip


class Section(BaseModel):
    # Strict, because lax mode takes `true` for 1.
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class InputSection(Section):
    path: Text
    """A file, a folder or a glob, as a path or a URL."""
    format: defaults.Format | None = None
    """The files' format, such as `parquet` or `delta`, if nothing else says."""
    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """A Delta table's version, or an Iceberg table's snapshot id. By default the current one."""
    array: Text | None = None
    """The array to use, in a group that holds several."""
    feature_dim: Text | int | Annotated[list[Text | int], Field(min_length=1)] | None = None
    """The dimension that holds the features, by name or number, or several."""
    columns: Annotated[list[Text], Field(min_length=1)] | None = None
    """The features: a table's columns, a group's variables, or named bands."""
    id_column: Text | None = None
    """A column or array that is carried through to exported labels."""
    weights: Text | None = None
    """An array or a column with one weight per row."""
    missing: defaults.Missing = defaults.MISSING
    """`error`, or `skip` to give rows with NaN the label -1."""
    nodata: int | float | None = None
    """A value that means missing, where the file does not say so. Such rows get the label -1."""
    null_values: list[Text] | None = None
    """Tables: text that means missing, such as `["?"]`, besides the usual `NA` and empty cells."""
    absent_chunks: Literal["error", "fill"] = "error"
    """`error`, or `fill` to read a chunk that is not stored as the array's fill value."""
    chunk_rows: Literal["auto"] | Count = "auto"
    """`auto`, or the most rows in a chunk."""
    fingerprint: defaults.Fingerprint = "files"
    """`files` notices a change by size and modification time or ETag; `content` reads all bytes."""
    separator: Text | None = None
    """CSV: the character between cells, or `whitespace`. By default it is told from the file."""
    decimal: Literal[".", ","] | None = None
    """CSV: the decimal mark. By default a dot."""
    thousands: Mark | None = None
    """CSV: the mark between thousands."""
    encoding: defaults.Encoding | None = None
    """CSV: `utf-8` (the default), `utf-16`, `utf-16-be`, `windows-1252` or `latin-1`."""
    skip_rows: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """CSV: lines above the header. By default, a title is passed over."""
    header: bool | None = None
    """CSV: whether the first line names the columns."""
    units_rows: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """CSV: lines to pass over under the header."""

    @field_validator("separator", mode="before")
    @classmethod
    def _tab(cls, value: object) -> object:
        value = "\t" if value in ("tab", "\\t") else value
        if isinstance(value, str) and len(value) > 1 and value != defaults.WHITESPACE:
            raise ValueError(f"should be one character, tab or {defaults.WHITESPACE}")
        return value

    @property
    def certain_format(self) -> Any:
        """None for a folder. What it holds shows only when it is opened, which checks again."""
        known = format_of(self.path, self.format, may_list=False)
        is_certain = self.format or known.name != "zarr" or re.search(r"\.(zarr|zip)", self.path)
        return known if is_certain else None

    @model_validator(mode="after")
    def _suits_the_path(self) -> Self:
        known = self.certain_format
        for key in ("array", "feature_dim", "null_values", *defaults.DIALECT) if known else ():
            if getattr(self, key) is not None and key not in known.settings:
                raise ValueError(f"input.{key} has no meaning for {self.path}. Leave it out")
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise ValueError("input.columns names a column twice")
        return self


class NystroemSection(Section):
    kernel: defaults.Kernel = defaults.KERNEL
    """`adaptive`, `rbf`, `laplacian` or `polynomial`."""
    n_components: Literal["auto"] | Count = "auto"
    """Landmarks. `auto` is up to 1,000 for the adaptive kernel, and 300 for the others."""
    gamma: Literal["auto"] | Annotated[float, Field(gt=0)] = "auto"
    """The classical kernels' scale. `auto` takes it from the data."""
    degree: Annotated[int, Field(ge=1, le=100)] = defaults.DEGREE
    """The polynomial kernel's degree."""
    coef0: Annotated[float, Field(ge=0)] = defaults.COEF0
    """The polynomial kernel's constant."""
    landmarks: Literal["uniform", "kmeans"] | list[list[float]] | None = None
    """`uniform`, `kmeans` or a list of rows. By default `kmeans` for the adaptive kernel only."""

    @model_validator(mode="after")
    def _gamma_has_a_use(self) -> Self:
        if self.kernel == "adaptive" and self.gamma != "auto":
            raise ValueError("the adaptive kernel has no gamma. Leave it out, or use kernel: rbf")
        return self


class FeaturesSection(Section):
    impute: defaults.Impute = "none"
    """`none`, or `mean` or `median` to fill in gaps. A gap among categories is then a category."""
    log: list[ColumnKey] = []
    """Columns that become log(1 + x), by name or by number from 0."""
    one_hot: list[ColumnKey] = []
    """Columns of categories. Each gives way to a column of 0 and 1 for each category."""
    scale: defaults.Scale = defaults.SCALE
    """`none`, `standard` for the mean and the variance, or `robust` for the quartiles."""
    column_weights: dict[Text, Annotated[float, Field(gt=0)]] = {}
    """Factors for the scaled columns, such as `{spend: 2}`."""
    pca: Count | None = None
    """Principal components to keep."""
    nystroem: NystroemSection | None = None
    """Kernel features, for clusters that are not convex."""

    @model_validator(mode="after")
    def _one_use_each(self) -> Self:
        if both := [column for column in self.log if column in self.one_hot]:
            raise ValueError(f"{both[0]} is under both features.log and features.one_hot. Keep one")
        return self


_KEYS_OF_ONE_ALGORITHM = {
    "branching": "hierarchical",
    "n_probe": "hierarchical",
    "size_min": "balanced",
    "size_max": "balanced",
}


class ModelSection(Section):
    n_clusters: Count | Candidates | Literal["auto"] | None = None
    """The number of clusters, a list to choose from, or `auto` to choose from 2 to 20."""
    algorithm: Literal["lloyd", "minibatch", "hierarchical", "balanced"] = "lloyd"
    """`lloyd`, which is exact, `minibatch`, `hierarchical` or `balanced`."""
    metric: defaults.Metric = defaults.METRIC
    """`euclidean`, `cosine`, `manhattan` or `mahalanobis`."""
    init: Literal[defaults.Init, "previous"] | list[list[float]] = defaults.INIT
    """`auto`, `k-means++`, `k-means||`, `random`, `previous`, or centres in the input's units."""
    n_init: Count = defaults.N_INIT
    """Starts to try. The lowest inertia wins."""
    max_iter: Count = defaults.MAX_ITER
    """The most iterations of one start."""
    tol: Annotated[float, Field(ge=0)] = defaults.TOL
    """Stop when the centres' squared moves sum to this fraction of the mean feature variance."""
    batch_size: Count = defaults.BATCH_SIZE
    """Rows in a mini-batch."""
    branching: Literal["auto"] | Annotated[int, Field(ge=2, le=2**31 - 1)] = "auto"
    """`hierarchical`: the most children of a node. 2 is bisecting k-means."""
    n_probe: Literal["auto"] | Count = "auto"
    """`hierarchical`: the nodes at each level under which a row looks. `auto` takes 3 to 16."""
    size_min: Annotated[int, Field(ge=0)] | None = None
    """`balanced`: the fewest rows in a cluster. With neither bound, sizes differ by 1 at most."""
    size_max: Annotated[int, Field(ge=1)] | None = None
    """`balanced`: the most rows in a cluster."""
    previous: Text = "latest"
    """Whose cluster numbers to keep: the job's `latest` success, `none`, or a model's path."""
    path: Text | None = None
    """A saved model, run folder or job folder to label with. Nothing is fitted."""

    @model_validator(mode="after")
    def _suits_the_algorithm(self) -> Self:
        algorithm = self.algorithm
        for key, owner in _KEYS_OF_ONE_ALGORITHM.items():
            if algorithm != owner and getattr(self, key) not in ("auto", None):
                raise ValueError(f"model.{key} needs algorithm: {owner}. Set that, or leave it out")
        if algorithm not in _KEYS_OF_ONE_ALGORITHM.values():
            return self
        if self.metric == "manhattan":
            raise ValueError(f"{algorithm} needs means. Use algorithm: lloyd with manhattan")
        if isinstance(self.n_clusters, list) or self.n_clusters == "auto":
            raise ValueError(f"k is chosen for algorithm: lloyd. Give {algorithm} one n_clusters")
        if algorithm == "hierarchical" and self.init != "auto":
            raise ValueError("a tree makes its own start by splitting. Leave model.init out")
        if self.size_min and self.size_max and self.size_min > self.size_max:
            raise ValueError(f"size_min is {self.size_min}, above size_max, {self.size_max}")
        return self

    @model_validator(mode="after")
    def _has_a_meaning(self) -> Self:
        if self.path is None and self.n_clusters is None:
            raise ValueError("model.n_clusters is required. Add it")
        if self.algorithm == "minibatch" and self.metric == "manhattan":
            raise ValueError("a median has no running form. Use algorithm: lloyd with manhattan")
        if isinstance(self.init, list):
            if len(self.init) != self.n_clusters:
                raise ValueError(
                    f"init lists {len(self.init)} centres, but n_clusters is {self.n_clusters}"
                )
            if len(widths := {len(centre) for centre in self.init}) > 1:
                raise ValueError(f"init's centres have different lengths: {sorted(widths)}")
        return self


class Duplicates(Section):
    threshold: Annotated[float, Field(ge=0)]
    """A row duplicates the first earlier one of its cluster within this distance."""


class EvenSample(Section):
    n_rows: Count
    """Rows to draw evenly over the clusters. Duplicates, if they are sought, are left out."""
    export: bool = False
    """Whether to write those rows, with their features, to sample.parquet. It takes a read."""


class CurateSection(Section):
    duplicates: Duplicates | None = None
    """Adds `duplicate_of` to the labels and the export."""
    sample: EvenSample | None = None
    """Adds `sampled` to the labels and the export."""


class CheckLimits(Section):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _can_pass(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a check needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min is {self.min}, above max, {self.max}")
        return self


class EvaluateSection(Section):
    reference: Text | None = None
    """An array or a column of known labels, for `ari` and `nmi`."""
    checks: dict[Checked, CheckLimits] = {}
    """Bounds such as `silhouette: {min: 0.3}`. A run outside them exits 4 and is not published."""

    @model_validator(mode="after")
    def _has_a_reference(self) -> Self:
        if self.reference is None and {"ari", "nmi"} & set(self.checks):
            raise ValueError("a check on ari or nmi needs known labels. Set evaluate.reference")
        return self


class OutputSection(Section):
    path: Text = "runs"
    """A folder or URL. Runs go into a folder there with the job's name."""
    report: bool = True
    """Whether to write report.html."""
    export: Literal["none", "parquet", "csv", "geotiff", "netcdf"] = "none"
    """`parquet` or `csv` for a table of id, label and distance; or `geotiff` or `netcdf`."""
    carry: list[Text] = []
    """Columns or arrays of the input to copy into the table."""
    partition_by_cluster: bool = False
    """Whether the table is a folder, with one named `label=N` in it for each cluster."""
    escape_formulas: bool = True
    """Whether text in a CSV export that a spreadsheet would run as a formula gets a leading `'`."""
    n_nearest: Count = 1
    """Above 1, the labels also hold so many `nearest` centres, and each `nearest_distance`."""
    keep_last: Count | None = None
    """Successes to keep, and as many failures, besides pinned runs and the published one."""
    incremental: bool = False
    """With `model.path`: whether to read only the files that are new or changed."""
    metrics_file: Text | None = None
    """A file such as `job.prom`, rewritten after every start in Prometheus' text format."""

    @model_validator(mode="after")
    def _has_a_table(self) -> Self:
        for key in ("carry", "partition_by_cluster"):
            if getattr(self, key) and self.export not in ("parquet", "csv"):
                raise ValueError(f"output.{key} needs export: parquet or csv. Set that")
        return self

    @property
    def exported_name(self) -> str | None:
        return None if self.export == "none" else f"labels.{defaults.EXPORTS[self.export]}"


class ScheduleSection(Section):
    cron: Text
    """Five fields, such as `0 2 * * *`."""
    timezone: Text = "UTC"
    """Such as `Europe/Paris`."""

    @field_validator("cron")
    @classmethod
    def _five_fields(cls, value: str) -> str:
        Cron.parse(value)
        return value

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, value: str) -> str:
        try:
            if value != "UTC":
                zoneinfo.ZoneInfo(value)
        except (KeyError, ValueError, OSError):
            raise ValueError("should be a zone such as UTC or Europe/Paris") from None
        return value


#: Nobody who writes one of these means a folder of that name.
_SWITCH_WORDS = ("auto", "none", "null", "on", "off", "yes", "no", "true", "false", "0", "1")


class ComputeSection(Section):
    scheduler: Text = "threads"
    """`threads`, `local` for a Dask cluster on this machine, or a scheduler's address."""
    workers: Count | None = None
    """Threads or local processes; one per core by default. With an address, workers to wait for."""
    memory_limit: Text | None = None
    """Such as `4GB`: for the command's own process, and for each worker."""
    spill: Text = defaults.SPILL
    """Where rows that do not fit in memory are kept: `auto`, `none`, or a folder on each worker."""
    spill_limit: Text | None = None
    """Such as `100GB`, for each worker. By default, half of the disk's free space."""
    timeout: Annotated[float, Field(gt=0)] = defaults.TIMEOUT
    """Seconds to wait for a scheduler, a worker or a store, before exit 75."""

    @field_validator("scheduler")
    @classmethod
    def _known_scheduler(cls, value: str) -> str:
        if not re.fullmatch(r"threads|local|(\w+://)?[^/@\s]+:\d+|wss?://[^@\s]+", value):
            raise ValueError("should be threads, local or an address such as tcp://host:8786")
        return value

    @field_validator("spill")
    @classmethod
    def _own_disk(cls, value: str) -> str:
        if "://" in value:
            raise ValueError("should be auto, none or a folder on each worker's own disk")
        if value not in ("auto", "none") and value.lower() in _SWITCH_WORDS:
            raise ValueError(f"should be auto, none or a folder, such as ./{value}")
        return value

    @field_validator("memory_limit", "spill_limit")
    @classmethod
    def _size(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"(?i)\d+(\.\d+)?(e\d+)? ?([kmgtp]i?)?b?", value):
            raise ValueError("should be a size such as 4GB")
        if value and not parse_bytes(value):
            raise ValueError("should be above zero")
        return value


class Job(Section):
    """A kmeans-dask job."""

    version: Literal[1] = 1
    """The format of the job file."""
    name: Text = "job"
    """The folder for this job's runs. By default, the first job file's stem."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = defaults.SEED
    """Every random draw derives from it."""
    input: InputSection
    features: FeaturesSection = FeaturesSection()
    model: ModelSection
    curate: CurateSection = CurateSection()
    evaluate: EvaluateSection = EvaluateSection()
    output: OutputSection = OutputSection()
    compute: ComputeSection = ComputeSection()
    schedule: ScheduleSection | None = None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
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
        if kernel and model.algorithm == "minibatch":
            raise ValueError(
                "mini-batches save nothing with a kernel, where the features are the cost. "
                "Use algorithm: lloyd"
            )
        if kernel and model.algorithm != "lloyd":
            raise ValueError(f"a kernel works with algorithm: lloyd, and not {model.algorithm}")
        if kernel and self.curate.duplicates:
            raise ValueError("a kernel brings distinct rows together. Remove curate.duplicates")
        if model.algorithm == "balanced" and self.input.weights:
            raise ValueError("balanced bounds the number of rows. Remove input.weights")
        return self

    @property
    def exports_sample(self) -> bool:
        return bool(self.curate.sample and self.curate.sample.export)

    @model_validator(mode="after")
    def _can_be_incremental(self) -> Self:
        if not self.output.incremental:
            return self
        if not self.model.path:
            raise ValueError(
                "a fit needs every row, so output.incremental needs model.path. Set it"
            )
        if self.curate != CurateSection():
            raise ValueError("curate compares rows across files. Remove it, or output.incremental")
        if (known := self.input.certain_format) and not known.has_shards:
            raise ValueError("output.incremental needs a table or .npy files. Remove it")
        return self

    @field_validator("name")
    @classmethod
    def _one_folder(cls, value: str) -> str:
        if re.search(r"[/\\\x00-\x1f*?\[]|::", value) or value.startswith(".") or len(value) > 100:
            raise ValueError("should be a plain folder name, without / \\ * ? [ or a leading dot")
        return value
