import dask
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# With `auto`, a small input's backend would depend on what this process had run before. Commands
# that the tests start as processes keep `auto`.
dask.config.set({"kmeans-dask.device": "cpu"})


@pytest.fixture(scope="session")
def s3():
    """A moto server on loopback, with the bucket `bucket`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    from support import SECRET

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        fs = s3fs.S3FileSystem(use_listings_cache=False)
        fs.mkdir("bucket")
        yield fs
    server.stop()
