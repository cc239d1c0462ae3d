"""Writes a fitted model for other programs: as SQL, as ONNX, or as a table of its centres."""

from pathlib import Path
from typing import Any

import numpy as np

from kmeans_dask.estimators.base import model_of
from kmeans_dask.io.atomic import make_folder, new_file
from kmeans_dask.io.exports import check_is_free
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.errors import JobError

_ENDINGS = (".sql", ".onnx", ".csv", ".parquet", ".npy")
#: Parquet keeps statistics for each column, so wider centres are stored as one column of lists.
_MOST_COLUMNS = 4096


def export_model(estimator: Any, out: str, **sql_options: Any) -> None:
    """Write the model to the new file `out`, in the format that its ending names.

    `sql_options` are the arguments of `to_sql`.
    """
    model, ending = model_of(estimator), Path(out).suffix.lower()
    if ending not in _ENDINGS:
        raise JobError(f"{out} should end in one of {', '.join(_ENDINGS)}.")
    if ending != ".sql" and sql_options:
        raise JobError(f"--{min(sql_options)} is for a .sql file. Leave it out.")
    if ending == ".sql" and "table" not in sql_options:
        raise JobError("A .sql file needs --table, the name of the table whose rows it labels.")
    check_is_free(out := absolute(out))
    make_folder(out.rpartition("/")[0], parents=True)
    with new_file(out) as path, Path(path).open("wb") as file:
        if ending == ".sql":
            file.write(f"{estimator.to_sql(**sql_options)}\n".encode())
        elif ending == ".onnx":
            file.write(estimator.to_onnx().SerializeToString())
        elif ending == ".npy":
            np.save(file, model.prototypes)
        elif ending == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(_centre_table(model, _MOST_COLUMNS), file)
        else:
            from kmeans_dask.io.exports.tables import write_csv

            write_csv([_centre_table(model, np.inf)], path, escape=True)


def _centre_table(model: Any, most_columns: float) -> Any:
    """Return an Arrow table with each cluster's label, and its centre in the input's units."""
    import pyarrow as pa

    centres, names = model.prototypes, model.column_names
    if len(names) > most_columns:
        columns = [pa.FixedSizeListArray.from_arrays(centres.ravel(), len(names))]
        names = ["center"]
    else:
        columns = list(centres.T)
    labels = np.arange(len(centres), dtype=np.int32)
    return pa.table([labels, *columns], [model.result_name("label"), *names])
