"""The errors that users can act on."""


class BackendError(RuntimeError):
    """A backend cannot be used. The subclasses say why."""

    is_failure = False  # a fault to report, as against a limit of the machine or the backend


class BackendMissing(BackendError):
    """A library, operator or driver that it needs is not installed."""


class BackendRefused(BackendError):
    """The problem lies outside the limits that it declares."""


class BackendCrashed(BackendError):
    """It raised an error that it did not declare."""

    is_failure = True


class BackendWrong(BackendError):
    """It ran, and disagrees with the reference."""

    is_failure = True


class DeviceFault(BackendCrashed):
    """It left the device unusable, so nothing else can be tried in this process."""


class CheckpointError(ValueError):
    """A checkpoint's config or tensors are not what the format calls for."""
