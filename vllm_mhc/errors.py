"""The errors that users can act on."""


class BackendError(RuntimeError):
    """A backend is missing, refuses a problem or disagrees with the reference."""


class CheckpointError(ValueError):
    """A checkpoint's config or tensors are not what the format calls for."""
