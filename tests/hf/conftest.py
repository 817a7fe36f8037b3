import shutil

import pytest

from tests.support.mhc_models import save_mhc_model


@pytest.fixture(autouse=True)
def _on_the_reference(reference_backend):
    pass


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_mhc_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def editable(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "edited")
