"""Every expected failure, each with the exit code that the command line gives it."""


class Error(Exception):
    """An expected failure. The message names the thing at fault and the remedy."""

    exit_code = 4


class CheckError(Error):
    """The work ran, and its result failed a check."""

    exit_code = 1


class UsageError(Error):
    """Options that are malformed or do not go together."""

    exit_code = 2


class DeviceError(Error):
    """A device that is absent, unreachable or misbehaving."""

    exit_code = 3


class InputError(Error):
    """A model, package, array or path that cannot be used."""

    exit_code = 4


class CompilerError(InputError):
    """A model on which TVM or LLVM failed or crashed."""


class MissingDependencyError(Error):
    """A part that has to be installed first."""

    exit_code = 5


class InterruptedRunError(Error):
    """A run that `Session.interrupt` ended."""

    exit_code = 130
