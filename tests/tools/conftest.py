import shutil

import pytest

from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def _plain_llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("plain"))


@pytest.fixture
def source(_plain_llama, tmp_path):
    """A plain model that the test may edit."""
    return shutil.copytree(_plain_llama, tmp_path / "source")


@pytest.fixture
def dest(tmp_path):
    """Alone in its parent, so that anything left behind shows."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "dest"
