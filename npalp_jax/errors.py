"""The two ways in which the library refuses to answer."""


class InputError(ValueError):
    """Data, a setting or a file that cannot be used. The message names the cause.

    >>> try:
    ...     npalp.read({"level": [1.0, 2.0]}, state="depth")
    ... except npalp.InputError as error:
    ...     print("depth" in str(error))
    True
    """


class ConvergenceError(RuntimeError):
    """A solve that ended without an answer to trust.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> try:
    ...     jax.jit(npalp.solve)(data, -1.0, 0.5).check()  # compiled code cannot raise
    ... except npalp.ConvergenceError:
    ...     print("failed")
    failed
    """
