"""The same rows, as the libraries of several fields write them."""

import shutil
import warnings

import anndata
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import rasterio
import scipy.sparse
import xarray as xr

from support import blobs, documents

#: Quarters, which every type of float holds.
ROWS = np.round(blobs(240, d=4, k=3)[0] * 4) / 4
COUNTS = documents(240)
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_015.5, 0, -30, 4_100_000)}


def hive(path):
    days = FRAME.assign(day=np.repeat([9, 10, 11], 80), shop="a b")
    pq.write_to_dataset(pa.table(days), path, ["day", "shop"], row_group_size=33)
    (path / "_SUCCESS").touch()
    (path / "README.txt").write_text("Events.\n")


def shards(path, dtype=np.float16):
    path.mkdir()
    for i, rows in enumerate(np.split(ROWS, np.arange(10) ** 2)):
        np.save(path / f"emb_{i}.npy", rows.astype(dtype))


def spark(path):
    dense = [{"type": 1, "size": None, "indices": None, "values": row} for row in ROWS.tolist()]
    sparse = [{"type": 0, "size": 4, "indices": r.nonzero()[0], "values": r[r != 0]} for r in ROWS]
    pq.write_table(pa.table({"features": dense[:100] + sparse[100:]}), path)


def halves(path):
    pq.write_table(pa.table({name: FRAME[name].astype("f2").to_numpy() for name in FRAME}), path)


def aligned(path):
    path.write_text(FRAME.to_string(index=False))


def raster(path, values=None, **options):
    values = ROWS.T.reshape(4, 12, 20) if values is None else values
    sides = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(
        path, "w", **{"driver": "GTiff", **GRID, **sides} | options, dtype=values.dtype
    ) as file:
        file.write(values)
    return path


def band_files(path):
    path.mkdir()
    for number, band in zip((2, 3, 4, 10), ROWS.T.reshape(4, 1, 12, 20), strict=True):
        raster(path / f"LC08_{path.name}_B{number}.TIF", band)


def netcdf(path, **options):
    cube = xr.Dataset({"v": (("band", "lat", "lon"), ROWS.T.reshape(4, 12, 20))})
    packing = {"v": {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -32768}}
    cube.assign_coords(lat=np.arange(12.0)).to_netcdf(path, encoding=packing, **options)


def cells(path, X=ROWS, obs=None):
    with warnings.catch_warnings(action="ignore"), pd.option_context("future.infer_string", False):
        kinds = pd.Categorical([None, *"abc" * 80][:240])
        table = pd.DataFrame(
            {"kind": kinds, "age": pd.array([1, None] * 120)}, [f"cell-{i}" for i in range(240)]
        )
        is_usual = X.shape[0] == len(table)
        data = anndata.AnnData(
            X, table if is_usual else obs, obsm={"X_pca": ROWS} if is_usual else {}
        )
        if path.suffix == ".h5ad":
            return data.write_h5ad(path, compression="gzip")
        data.write_zarr(folder := path.with_name("adata.zarr"))
    if path.suffix == ".zip":
        shutil.make_archive(folder, "zip", folder.parent, folder.name)
    return None


#: By the name of the file: how it is written, and the settings that it needs.
DENSE = {
    "events": (hive, {}),
    "shards": (shards, {}),
    "bfloat16": (lambda path: shards(path, ml_dtypes.bfloat16), {}),
    "vectors.csv": (pd.DataFrame({"embedding": ROWS.tolist()}).to_csv, {}),
    "spark.parquet": (spark, {}),
    "halves.parquet": (halves, {}),
    "spaces.txt": (lambda path: np.savetxt(path, ROWS), {}),
    "comment.txt": (lambda path: np.savetxt(path, ROWS, "%8.2f", header="a b c d"), {}),
    "aligned.dat": (aligned, {"format": "csv"}),
    "table": (lambda path: FRAME.to_csv(path, index=False), {"format": "csv"}),
    "cloud.tif": (lambda path: raster(path, driver="COG"), {}),
    "bands": (band_files, {}),
    "classic.nc": (lambda path: netcdf(path, engine="scipy"), {}),
    "four.nc": (lambda path: netcdf(path, engine="h5netcdf"), {}),
    "cells.h5ad": (cells, {}),
    "adata.zarr.zip": (lambda path: cells(path, COUNTS), {"array": "obsm/X_pca"}),
}
SPARSE = {
    "counts.npz": (lambda path: scipy.sparse.save_npz(path, COUNTS), {}),
    "columns.npz": (lambda path: scipy.sparse.save_npz(path, COUNTS.tocsc()), {}),
    "counts.h5ad": (lambda path: cells(path, COUNTS), {}),
    "columns.h5ad": (lambda path: cells(path, COUNTS.tocsc()), {}),
    "adata.zarr": (lambda path: cells(path, COUNTS), {}),
}


def written(folder, name):
    (DENSE | SPARSE)[name][0](folder / name)
    return folder / name
