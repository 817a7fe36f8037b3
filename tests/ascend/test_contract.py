"""Each backend, forced onto CPU tensors with an unknown chip."""

import pytest

from tests.ascend import contracts
from tests.ascend.vendor_stand_ins import cann_stand_in

pytestmark = pytest.mark.usefixtures("vendor_ops")


class TestNewerCann(contracts.CannContract):
    release = "newer"

    @pytest.fixture(autouse=True)
    def _cann(self):
        with cann_stand_in(self.release):
            yield


class TestOlderCann(TestNewerCann):
    release = "older"
    lacks = (*TestNewerCann.lacks, "delayed_pre")


class TestVllmAscend(contracts.VllmAscendContract):
    pass


class TestTorchNpu(contracts.TorchNpuContract):
    pass
