"""``torchvf fit --model``: equations as arguments, or in a file."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torchvf
from torchvf.model.formula import MAX_LENGTH

OTHER_FITS = ("hidden", "terms", "delays", "lag", "grid", "velocities")
EQUATION = re.compile(r"(?:d(?P<rate>.+?)\s*/\s*dt|(?P<state>.+?)'?)\s*=(?P<formula>.*)")
MAX_FILE = 32 * MAX_LENGTH  # bytes: more than the longest model


def parametric_field(arguments: Namespace) -> Any:
    for option in OTHER_FITS:
        if getattr(arguments, option) is not None:
            raise ValueError(f"--{option} does not go with --model, which names the whole state")
    if arguments.field != "smooth":
        raise ValueError(f"--field {arguments.field} does not go with --model")
    model, start = read_model(arguments.model), dict(arguments.start or ())
    return torchvf.ParametricField(model, start, arguments.rest, seed=arguments.seed)


def read_model(given: list[str]) -> dict[str, str]:
    """Formulas by state, from equations or from files that hold one to a line."""
    model = {}
    text = "\n".join(each if "=" in each else _read(Path(each)) for each in given)
    for line in filter(None, map(str.strip, re.split("[;\n]", re.sub("#.*", "", text)))):
        if not (found := EQUATION.fullmatch(line)):
            raise ValueError(f"expected an equation like x' = -k*x, got {line!r:.60}")
        if (state := (found["rate"] or found["state"]).strip("` ")) in model:
            raise ValueError(f"--model has two equations for {state!r}")
        model[state] = found["formula"].strip()
    return model


def _read(path: Path) -> str:
    if not path.is_file():
        raise ValueError(
            f'--model takes equations in quotes, like "x\' = -k*x", or a file; {str(path)!r:.60} '
            "is neither"
        )
    if path.stat().st_size > MAX_FILE:
        raise ValueError(f"{path} is too large for a file of equations; do the data come first?")
    return path.read_text(encoding="utf-8-sig")
