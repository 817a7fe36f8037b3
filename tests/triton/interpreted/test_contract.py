from tests.contract import Contract


class TestTriton(Contract):
    backend = "triton"
    examples = 6
