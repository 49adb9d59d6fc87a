"""Progress on stderr, shown only on a terminal and cleared afterwards."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def activity(text: str, enabled: bool = True) -> Iterator[Callable[[str], None]]:
    """Show a spinner, a clock and a line of text. Yields the function that replaces the text."""
    console = Console(stderr=True)
    if not (enabled and console.is_terminal):
        yield lambda _: None
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(text, total=None)
        yield lambda new: display.update(task, description=new)
