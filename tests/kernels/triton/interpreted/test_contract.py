from tests.kernels.contract import Contract


class TestTriton(Contract):
    backend = "triton"
    batch_sizes = (1, 2, 7, 35)
    examples = 4
