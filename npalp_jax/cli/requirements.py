"""The options of `npalp fit` that say what a plant's controller must respect."""

from typing import Annotated, Any

import typer

from npalp_jax.errors import InputError


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="For a plant")


Words = list[str] | None
History = Annotated[int | None, _option("STEPS", "Past steps that the policy uses; chosen by default.")]
Bounds = Annotated[Words, _option("[INPUT=]LOW:HIGH", "An input's bounds, as in steam=0:100.")]
MaxMove = Annotated[Words, _option("[INPUT=]MOVE", "An input's largest move in one step.")]
MovePrice = Annotated[Words, _option("[INPUT=]PRICE", "The reward lost for each unit that an input moves.")]
Avoid = Annotated[Words, _option("FORMULA", "A condition to stay out of, such as 'temp > 77'.")]
Setpoints = Annotated[Words, _option("COLUMNS", "The state's setpoints; found by default.")]
Disturbances = Annotated[Words, _option("COLUMNS", "The state's measured disturbances; found by default.")]


def split(words: Words) -> list[str] | None:
    """Take an option that was repeated, or given as a list with commas."""
    return [word.strip() for entry in words or () for word in entry.split(",") if word.strip()] or None


def per_input(words: Words, flag: str, example: str) -> dict[str, Any] | None:
    """Turn words such as steam=0:100 into a mapping. A value with no name is for every input."""
    found = {}
    for word in split(words) or ():
        name, _, value = word.rpartition("=")
        try:
            numbers = [float(part) for part in value.split(":")]
        except ValueError:
            numbers = []
        if len(numbers) != example.count(":") + 1:
            raise InputError(f"{flag} takes a value such as {example} or steam={example}, not {word!r}")
        found[name or "*"] = numbers if len(numbers) > 1 else numbers[0]
    return found or None
