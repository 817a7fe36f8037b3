from tests.contract import Contract


class TestReference(Contract):
    backend = "reference"
