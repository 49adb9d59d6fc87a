"""Where a command writes its result."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from npalp_jax.errors import InputError


def require_output(output: Path, *inputs: Path) -> None:
    """Raise now, before long work, if this file could not be written or would replace an input."""
    from npalp_jax._util.storage import require_writable

    require_writable(output)
    for path in inputs:
        is_inside = output.resolve().is_relative_to(path.resolve())
        if output.exists() and path.exists() and (is_inside or output.samefile(path)):
            raise InputError(f"the output {output} would replace the input {path}")


class Destination:
    """The file named with -o, or else the default. `path` is final only after `writing`."""

    def __init__(self, output: Path | None, default: str, *inputs: Path) -> None:
        from npalp_jax._util.storage import free_names

        self.default = Path(default) if output is None else None
        self.path = output or next(free_names(Path(default)))
        require_output(self.path, *inputs)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the path to write to. A default is named afterwards: another run may take it meanwhile."""
        from npalp_jax._util.storage import draft_beside, move_to_free_name

        if self.default is None:
            yield self.path
            return
        with draft_beside(self.default, self.default.suffix) as draft:
            yield draft
            self.path = move_to_free_name(draft, self.default)
