import shutil
from pathlib import Path

import pytest

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def stored(request):
    """The folder of files that a release wrote, for reading only: `format_1` unless the test names another."""
    return DATA / getattr(request, "param", "format_1")


@pytest.fixture
def copies(stored):
    """Copy the stored files into the working folder."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
