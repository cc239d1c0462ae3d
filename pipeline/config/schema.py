"""What a job may say. Defaults come from the library."""

import re
from typing import Annotated, Literal, Self

from dask.utils import parse_bytes
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from kmeans_dask import defaults

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    # Strict, because lax mode takes `true` for 1.
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Input(Section):
    path: Text
    """A Zarr path or URL."""
    array: Text | None = None
    """The array to use, in a group that holds several."""
    weights: Text | None = None
    """An array or a column with one weight per row."""
    missing: defaults.Missing = defaults.MISSING
    """`error`, or `skip` to give rows with NaN the label -1."""
    chunk_rows: Literal["auto"] | Count = "auto"
    """`auto`, or the most rows in a chunk."""
    fingerprint: Literal["files", "content"] = "files"
    """`files` notices a change by size and modification time or ETag; `content` reads all bytes."""


class Features(Section):
    scale: defaults.Scale = defaults.SCALE
    """`none`, or `standard` for zero mean and unit variance in each column."""


class Model(Section):
    n_clusters: Count
    """The number of clusters."""
    metric: defaults.Metric = defaults.METRIC
    """`euclidean`, `cosine`, `manhattan` or `mahalanobis`."""
    init: defaults.Init | list[list[float]] = defaults.INIT
    """`auto`, `k-means++`, `k-means||`, `random`, or a list of centres in the input's units."""
    n_init: Count = defaults.N_INIT
    """Starts to try. The lowest inertia wins."""
    max_iter: Count = defaults.MAX_ITER
    """The most iterations of one start."""
    tol: Annotated[float, Field(ge=0)] = defaults.TOL
    """Stop when the centres' squared moves sum to this fraction of the mean feature variance."""

    @model_validator(mode="after")
    def _centres_fit(self) -> Self:
        if isinstance(self.init, list):
            if len(self.init) != self.n_clusters:
                raise ValueError(
                    f"init lists {len(self.init)} centres, but n_clusters is {self.n_clusters}"
                )
            if len(widths := {len(centre) for centre in self.init}) > 1:
                raise ValueError(f"init's centres have different lengths: {sorted(widths)}")
        return self


class Output(Section):
    path: Text = "runs"
    """A folder or URL. Runs go into a folder there with the job's name."""


class Compute(Section):
    scheduler: Text = "threads"
    """`threads`, `local` for a Dask cluster on this machine, or a scheduler's address."""
    workers: Count | None = None
    """Threads or local processes; one per core by default. With an address, workers to wait for."""
    memory_limit: Text | None = None
    """Such as `4GB`: per local worker, or for the process with threads."""
    timeout: Annotated[float, Field(gt=0)] = defaults.TIMEOUT
    """Seconds to wait for a scheduler or for workers, before exit 75."""

    @field_validator("scheduler")
    @classmethod
    def _known_scheduler(cls, value: str) -> str:
        if not re.fullmatch(r"threads|local|(\w+://)?[^/@\s]+:\d+|wss?://[^@\s]+", value):
            raise ValueError("should be threads, local or an address such as tcp://host:8786")
        return value

    @field_validator("memory_limit")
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
    input: Input
    features: Features = Features()
    model: Model
    output: Output = Output()
    compute: Compute = Compute()

    @field_validator("name")
    @classmethod
    def _one_folder(cls, value: str) -> str:
        if re.search(r"[/\\\x00-\x1f*?\[]|::", value) or value.startswith(".") or len(value) > 100:
            raise ValueError("should be a plain folder name, without / \\ * ? [ or a leading dot")
        return value
