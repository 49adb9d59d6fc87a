"""The `npalp` command. Nothing here imports JAX until a command runs."""

import sys

from npalp_jax._util.interrupts import exit_on_interrupt
from npalp_jax.errors import ConvergenceError, InputError

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A failure is one line on stderr: status 2 for bad usage, 130 for Ctrl-C, else 1."""
    if arguments is None:  # the process is the command's own
        exit_on_interrupt()
        arguments = sys.argv[1:]
    # Only now, so that Ctrl-C during these imports is handled too.
    import typer

    from npalp_jax.cli.commands import app
    from npalp_jax.cli.output import print_error

    try:
        status = app(arguments or ["--help"], prog_name="npalp", standalone_mode=False)
    except (InputError, ConvergenceError) as error:
        status = print_error(str(error))
    except OSError as error:
        status = print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.TyperException as error:
        status = print_error(error.format_message(), error.exit_code)
    except Exception as error:  # an environment's own failure, or the device out of memory
        status = print_error(f"{type(error).__name__}: {error}")
    sys.exit(status or 0)
