from tests.kernels.contract import Contract


class TestReference(Contract):
    backend = "reference"
