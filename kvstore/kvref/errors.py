"""kvref's exceptions. Every one but `ClusterError` is a refusal: the call that raised it changed nothing."""


class KVRefError(Exception):
    """The base of all that kvref raises on purpose."""


class ArgumentError(KVRefError, ValueError):
    """A key, shape, dtype, name or option is wrong, or cannot be honoured."""


class StateError(KVRefError, RuntimeError):
    """The call comes at the wrong time: before a key's init, after `close`, twice where once is allowed."""


class StaleGradientError(StateError):
    """A step found no fresh gradient for some parameter."""


class DeviceError(KVRefError, RuntimeError):
    """Arrays on different devices met in one operation, or a device cannot do what was asked."""


class WorkspaceError(KVRefError, MemoryError):
    """More scratch memory was asked for than `workspace_limit_mb` leaves."""


class CheckpointError(KVRefError):
    """A checkpoint cannot be written or read, or does not fit what it is loaded into."""


class ClusterError(KVRefError):
    """Another process failed or could not be reached. The message says whether the operation may have happened."""


class PeerLostError(ClusterError):
    """A worker or a server has ended, is frozen or cannot be reached. The message names it."""


class ClusterTimeoutError(ClusterError):
    """Every peer seems alive, but a wait went past `progress_timeout_s`."""


class MismatchError(ClusterError):
    """The workers' calls do not fit together: other shapes, options or verbs, or each waits for another."""
