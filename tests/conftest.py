import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "agg"


def pytest_collection_modifyitems(items):
    """Commands show warnings to the user, and go on."""
    for item in items:
        if item.path.parent.name != "library":
            item.add_marker(pytest.mark.filterwarnings("always::kmeans_dask.errors.DataWarning"))
