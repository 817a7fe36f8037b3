import logging

import pytest

from vllm_mhc.log import logger

pytest.register_assert_rewrite("tests.kernels.contract")


@pytest.fixture
def mhc_log(caplog):
    """Our log lines. vLLM stops its loggers from propagating, which hides them from plain `caplog`."""
    logger.addHandler(caplog.handler)
    propagate, logger.propagate = logger.propagate, False
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.propagate = propagate
    logger.removeHandler(caplog.handler)


@pytest.fixture
def reference_backend(monkeypatch):
    """Spares compiling kernels for every shape and dtype."""
    monkeypatch.setenv("VLLM_MHC_BACKEND", "reference")
