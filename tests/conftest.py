import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The folder of real images."""
    if not os.environ.get("SEPDA_DATA"):
        pytest.skip("SEPDA_DATA does not name the folder of real images")
    return Path(os.environ["SEPDA_DATA"]).resolve()
