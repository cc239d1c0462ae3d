"""Every read of a store confirms what was found when it was opened."""

import json
import multiprocessing
import pickle
import shutil
from pathlib import Path

import dask
import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options
from zarr.codecs import BloscCodec, ShardingCodec

from kmeans_dask import KMeans, errors, open_points
from kmeans_dask.errors import DataError
from servers import Answer, Served
from support import blobs, store

ROWS = 100 + blobs(400)[0]
BLOSC = BloscCodec(shuffle="noshuffle")
INDEX_FIRST = ShardingCodec(chunk_shape=(50, 4), index_location="start")
LAYOUTS = [
    {},
    {"fill_value": np.nan},
    {"compressors": None},
    {"compressors": BLOSC},
    {"compressors": zarr.codecs.GzipCodec()},
    {"zarr_format": 2},
    {"chunks": (50, 4), "shards": (100, 4)},
    {"serializer": INDEX_FIRST, "compressors": None},
]


def read(points):
    """The stored values, in one piece."""
    return points.source.read((slice(0, points.n_rows),))


def third_chunk(path):
    return next(file for file in (path / "c/2/0", path / "2.0") if file.exists())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [None, 0, 0.4, 0.9])
def test_a_chunk_that_goes_or_is_cut_is_named(layout, kept, tmp_path):
    path = store(tmp_path / "x.zarr", ROWS, 100, **layout)
    points, chunk = open_points(path, absent_chunks="fill", missing="skip"), third_chunk(path)
    whole = chunk.read_bytes()
    chunk.unlink() if kept is None else chunk.write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(DataError, match=f"chunk {chunk.relative_to(path)} "):
        KMeans(2).fit(points)
    with pytest.raises(DataError):
        points.source.read((slice(250, 300),))


def test_on_a_store_that_cannot_list_only_chunks_absent_at_opening_are_filled():
    class Unlisted(zarr.storage.MemoryStore):
        supports_listing = False

    keys = {}
    array = zarr.create_array(Unlisted(keys), data=ROWS, chunks=(100, 4))
    del keys["c/1/0"]
    with pytest.raises(DataError, match="lacks the chunk c/1/0"):
        open_points(array, absent_chunks="error")
    points = open_points(array, absent_chunks="fill")
    assert not read(points)[100:200].any()
    del keys["c/2/0"]
    with pytest.raises(DataError, match="chunk c/2/0"):
        read(points)


@pytest.mark.parametrize("ending", ["zarr", "npy"])
@pytest.mark.parametrize("rewritten", [None, ROWS.astype("i8"), ROWS[:300], np.tile(ROWS, (2, 1))])
def test_lazy_labels_of_a_moved_or_rewritten_store_are_an_error(ending, rewritten, tmp_path):
    path = tmp_path / f"x.{ending}"
    save = np.save if ending == "npy" else lambda path, rows: store(path, rows, 100)
    save(path, ROWS)
    labels = KMeans(2).fit(path).labels_
    shutil.move(path, tmp_path / "moved")
    if rewritten is not None:
        save(path, rewritten)
    with pytest.raises(DataError, match=f"x.{ending}"):
        labels.compute()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_relative_path_is_resolved_at_opening(zipped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.make_archive("x", "zip", store("x.zarr", ROWS, 100))
    array = zarr.open(zarr.storage.ZipStore("x.zip") if zipped else "x.zarr", mode="r")
    travelling = pickle.dumps(open_points(array))
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(read(pickle.loads(travelling)), ROWS)
    if not zipped:
        with pytest.raises(DataError, match="another working folder"):
            open_points(array)


def test_what_travels_does_not_grow_with_the_chunks(tmp_path):
    sizes = []
    for n_rows in (10, 20_000):
        array = zarr.create_array(
            tmp_path / f"{n_rows:05}", shape=(n_rows, 1), chunks=(1, 1), dtype="f4"
        )
        sizes.append(len(pickle.dumps(open_points(array, absent_chunks="fill"))))
    assert sizes[1] < sizes[0] + 100


def test_a_store_objects_options_go_with_every_request(tmp_path):
    group = zarr.create_group(tmp_path / "x.zarr")
    group.create_array("v", data=ROWS, chunks=(100, 4), dimension_names=["row", "band"])
    group.create_array("band", data=np.arange(1, 5), dimension_names=["band"])
    with Served(tmp_path) as server:
        server.fault = lambda request, _: None if request.headers["Team"] else Answer(401)
        options = {"headers": {"Team": "a"}}
        array = zarr.open(f"{server.url}/x.zarr/v", mode="r", storage_options=options)
        points = pickle.loads(pickle.dumps(open_points(array)))
        points.source.probe()
        np.testing.assert_array_equal(read(points), ROWS)
        assert points.feature_names == ("1", "2", "3", "4")
        before = points.fingerprint()
        group["v"][0] = 0
        assert points.fingerprint() != before


class Hosted(LocalFileSystem):
    """Like SFTP, it takes its host from the URL, and no options that it does not know."""

    protocol = "hosted"

    def __init__(self, host, port):
        super().__init__()
        assert (host, port) == ("box", 2222)

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        options = infer_storage_options(path)
        return {"host": options["host"], "port": options["port"]}


def test_a_urls_host_and_port_are_kept(tmp_path):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    url = f"hosted://box:2222{store(tmp_path / 'x.zarr', ROWS, 100)}"
    points = pickle.loads(pickle.dumps(open_points(url)))
    points.source.probe()
    np.testing.assert_array_equal(read(points), ROWS)
    assert points.source.name == url
    assert points.fingerprint() == open_points(tmp_path / "x.zarr").fingerprint()


@pytest.mark.parametrize("layout", [LAYOUTS[0], *LAYOUTS[-2:]])
def test_a_web_server_needs_no_listings_or_ranges_and_a_404_is_an_error(layout, tmp_path):
    store(tmp_path / "x.zarr", ROWS, 100, **layout)
    with Served(tmp_path) as server:
        points = open_points(f"{server.url}/x.zarr")
        np.testing.assert_array_equal(points.source.read((slice(50, 400),)), ROWS[50:])
        server.fault = lambda request, _: Answer(404) if "c/2/0" in request.path else None
        with pytest.raises(DataError, match="chunk c/2/0"):
            KMeans(2).fit(points)


@pytest.mark.parametrize(
    "fault", [Answer(503), Answer(None), Answer(200, b"1234", cut=True), Answer(delay=600)]
)
def test_the_time_limit_of_the_opening_travels_and_ends_every_wait(fault, tmp_path):
    store(tmp_path / "x.zarr", ROWS)
    with Served(tmp_path) as server:
        with dask.config.set({"kmeans-dask.timeout": "400ms"}):
            points = pickle.loads(pickle.dumps(open_points(f"{server.url}/x.zarr")))
        server.fault = lambda *_: fault
        with pytest.raises(errors.StoreUnavailableError, match="c/0/0"):
            read(points)
        assert 1 < server.gets["/x.zarr/c/0/0"] < 20


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_over_its_own_connections(tmp_path):
    store(tmp_path / "x.zarr", ROWS, 100)
    with Served(tmp_path) as server, dask.config.set({"kmeans-dask.timeout": 5}):
        points = open_points(f"{server.url}/x.zarr")
        child = multiprocessing.get_context("fork").Process(
            target=read, args=(points,), daemon=True
        )
        child.start()
        child.join(30)
        assert child.exitcode == 0


def test_a_rectilinear_chunk_grid_loads_or_the_error_says_what_would_load_it(tmp_path):
    path = tmp_path / "x.zarr"
    metadata = json.loads((store(path, ROWS, compressors=None) / "zarr.json").read_text())
    shapes = {"kind": "inline", "chunk_shapes": [[50, 250, 100], [4]]}
    metadata["chunk_grid"] = {"name": "rectilinear", "configuration": shapes}
    (path / "zarr.json").write_text(json.dumps(metadata))
    for number, rows in enumerate(np.split(ROWS, [50, 300])):
        (path / f"c/{number}").mkdir(exist_ok=True)
        rows.tofile(path / f"c/{number}/0")
    if not hasattr(zarr.Array, "read_chunk_sizes"):
        with pytest.raises(DataError, match=r"Install zarr 3\.2"):
            open_points(path)
        return
    points = pickle.loads(pickle.dumps(open_points(path)))
    np.testing.assert_array_equal(KMeans(5).fit(points).labels_, KMeans(5).fit(ROWS).labels_)
    Path(path, "c/1/0").unlink()
    with pytest.raises(DataError, match="chunk c/1/0"):
        read(points)
