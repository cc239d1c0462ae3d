"""The application's own ways to stop."""


class JobError(Exception):
    """A job file or a flag cannot be used."""


class LockedError(Exception):
    """Another run of the job is under way."""


class InputChangedError(Exception):
    """The input changed while the run was reading it."""


class ChecksFailedError(Exception):
    """The result lies outside the bounds that the job sets."""


class Terminated(BaseException):
    """SIGTERM arrived. Like KeyboardInterrupt, no ordinary handler should swallow it."""
