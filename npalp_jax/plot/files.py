"""Write pictures."""

import os
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from npalp_jax._util import storage
from npalp_jax.errors import InputError


def picture_format(path: str | os.PathLike[str]) -> str:
    """Return the format that the file's ending names, or raise.

    >>> npalp.plot.picture_format("result.PNG")
    'png'
    """
    ending = Path(path).suffix[1:].lower()
    if ending not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot tell a picture format from the name {path}: end it in .png, .svg or .pdf")
    return ending


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure atomically, in the format that the path's ending names.

    >>> from matplotlib.figure import Figure
    >>> npalp.plot.save(Figure(), "empty.svg")
    """
    ending = picture_format(path)
    with storage.atomic_write(path) as file:
        figure.savefig(file, format=ending, dpi=120)
