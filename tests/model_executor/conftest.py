from functools import cache

import pytest

from tests.support.mhc_models import save_mhc_model


@pytest.fixture(scope="session")
def mhc_model(tmp_path_factory):
    """Makes each tiny checkpoint once. Tests that edit one must copy it."""
    return cache(lambda family, **options: save_mhc_model(family, tmp_path_factory.mktemp(family), **options))
