import sys

import pytest
from tensorflow_datasets.core.utils import gcs_utils


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """TFDS may not ask cloud storage, and nothing that we call may even want to."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    for name in ("gcs_path", "gcs_listdir", "exists"):
        monkeypatch.setattr(gcs_utils, name, lambda *_: pytest.fail("it asked cloud storage"))


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Yields an empty module's name for a file to mention, and fails if anything imports it."""
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "dataset_marker.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "modules")
    yield "dataset_marker"
    assert sys.modules.pop("dataset_marker", None) is None
