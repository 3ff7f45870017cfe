import zipfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def keras_directory(tmp_path_factory):
    """Return a directory whose `2/` and `3/` have the files that make_files.py saved."""
    directory = tmp_path_factory.mktemp("keras")
    for major in "23":
        with zipfile.ZipFile(Path(__file__).with_name(f"keras{major}.zip")) as archive:
            archive.extractall(directory / major)
    return directory
