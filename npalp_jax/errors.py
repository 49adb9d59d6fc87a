"""The two ways in which the library refuses to answer."""


class InputError(ValueError):
    """Data, a setting or a file that cannot be used. The message names the cause."""


class ConvergenceError(RuntimeError):
    """A solve that ended without an answer to trust."""
