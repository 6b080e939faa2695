"""The commands and their options. Nothing here imports torch."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from pathlib import Path
from typing import Any, NoReturn

FIELDS = {"smooth": "SmoothField", "knn": "KNNField"}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1e-3 is a value, not an option

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ArgumentTypeError(f"expected a finite number, got {text!r}")
    return value


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def delays(text: str) -> int | str:
    return text if text == "auto" else count(text)


def period(text: str) -> tuple[str, float]:
    column, _, value = text.rpartition("=")
    if not column:
        raise ArgumentTypeError(f"expected COL=PERIOD, like angle=360 or angle=2pi; got {text!r}")
    factor = math.pi if value.endswith("pi") else 1
    return column, positive(value.removesuffix("pi") or "1") * factor


def guess(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"expected NAME=VALUE, like k=2; got {text!r}")
    return name, number(value)


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="torchvf", description="Recover a vector field from noisy trajectories.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_options in (
        ("demo", "simulate, fit, report and write a figure", _demo),
        ("fit", "fit a field to trajectories in files", _fit),
        ("equations", "a field's equations, with standard errors", _equations),
        ("predict", "velocities at points, as CSV", _predict),
        ("rollout", "trajectories from starts, or forecasts from histories, as CSV", _rollout),
        ("simulate", "sample paths under the field's drift and diffusion, as CSV", _simulate),
        ("plot", "draw a field's phase portrait, uncertainty, forecasts or diagnostics", _plot),
    ):
        add_options(commands.add_parser(name, help=summary, description=summary))
    commands.add_parser("train", help="train a neural ODE from a config file")
    return parser


def _demo(parser: ArgumentParser) -> None:
    _add_output(parser, "FIGURE", default=Path("torchvf-demo.png"), help="default: %(default)s")
    _add_estimator(parser)


def _fit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, nargs="+", metavar="DATA", help="tables, .xlsx, .npz, .mat, .h5, ...")
    _add_output(parser, "FIELD", required=True, help="where to save it, as safetensors")
    _add_estimator(parser)
    add("--validation", type=Path, nargs="+", metavar="DATA", help="trajectories to tune on")
    add("--velocities", nargs="+", metavar="COL", help="measured ones, in place of times")
    add("--periods", type=period, nargs="+", metavar="COL=P", help="of angles, like theta=2pi")
    add(
        "--delays",
        type=delays,
        nargs="?",
        const="auto",
        metavar="N",
        help="use N delay coordinates, where the columns are not a full state; alone, it chooses N",
    )
    add("--terms", nargs="+", metavar="TERM", help="more candidates, like 'x/(K + x)'")
    add(
        "--hidden",
        type=count,
        nargs="?",
        const=True,
        metavar="N",
        help="add N unmeasured variables to the state; alone, it chooses N",
    )
    add("--model", nargs="+", metavar="EQUATION", help='known ones, like "x\' = -k*x", or a file')
    add("--start", type=guess, nargs="+", metavar="NAME=X", help="first guesses for --model")
    add("--rest", action="store_true", help="also learn what --model leaves")
    add("--grid", type=count, nargs="+", metavar="N", help="channels, then sites, like 2 16 16")
    add("--lag", type=positive, metavar="TIME", help="between delays; default: chosen")
    _add_reading(parser)


def _equations(parser: ArgumentParser) -> None:
    _add_field(parser)
    _add_output(parser, "FILE", help="default: standard output")
    add = parser.add_argument
    add("--format", choices=("text", "latex", "csv"), help="default: by the suffix, or text")
    add("--time-unit", metavar="UNIT", help="for data on dates: s, min, h, day or year")


def _predict(parser: ArgumentParser) -> None:
    _add_field(parser)
    parser.add_argument(
        "points",
        type=Path,
        metavar="POINTS",
        help="states; trajectories, if the field has delays or hidden columns",
    )
    _add_output(parser, "CSV", help="default: standard output")
    _add_constant_inputs(parser)
    _add_reading(parser)


def _rollout(parser: ArgumentParser) -> None:
    _add_field(parser)
    begin = parser.add_mutually_exclusive_group(required=True).add_argument
    begin("--start", type=number, nargs="+", metavar="X", help="one state")
    begin("--starts", type=Path, metavar="POINTS", help="a file with a state in each row")
    begin("--history", type=Path, nargs="+", metavar="DATA", help="trajectories to continue")
    add = parser.add_argument
    add("--duration", type=positive, metavar="TIME", help="default: that of the fit's own tests")
    add("--samples", type=count, default=201, metavar="N", help="rows for each trajectory (201)")
    _add_output(parser, "CSV", help="default: standard output")
    inputs = parser.add_mutually_exclusive_group()
    _add_constant_inputs(inputs)
    inputs.add_argument("--u-file", type=Path, metavar="DATA", help="a table of times and inputs")
    _add_reading(parser)


def _simulate(parser: ArgumentParser) -> None:
    _rollout(parser)
    add = parser.add_argument
    add("--paths", type=count, default=1, metavar="N", help="from each start or history (1)")
    add("--seed", type=count, default=0, help="default: 0")


def _plot(parser: ArgumentParser) -> None:
    _add_field(parser)
    _add_output(parser, "FIGURE", required=True, help=".png, .pdf or .svg")
    add = parser.add_argument
    maps = ("portrait", "uncertainty", "diffusion", "basins")
    kinds = (*maps, "bifurcation", "forecast", "diagnostics")
    add("--kind", choices=kinds, default="portrait", help="the last two need --data")
    add("--data", type=Path, nargs="+", metavar="DATA", help="trajectories to draw or to test on")
    add("--show", nargs="+", metavar="COL", help="the columns to draw; default: chosen")
    add("--along", default=0, metavar="INPUT", help="of a bifurcation, which --u then leaves out")
    _add_constant_inputs(parser)
    _add_reading(parser)


def _add_field(parser: ArgumentParser) -> None:
    parser.add_argument("field", type=Path, metavar="FIELD", help="as saved by fit")


def _add_output(parser: ArgumentParser, kind: str, **options: Any) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar=kind, **options)


def _add_estimator(parser: ArgumentParser) -> None:
    parser.add_argument("--field", choices=FIELDS, default="smooth", help="default: smooth")
    parser.add_argument("--seed", type=count, default=0, help="default: 0")


def _add_constant_inputs(parser: Any) -> None:
    parser.add_argument("--u", type=number, nargs="+", metavar="U", help="constant inputs")


def _add_reading(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading trajectories").add_argument
    add("--time", metavar="COL", help="the column of times, if it has no usual name")
    add("--step", type=positive, metavar="TIME", help="between rows, if no column holds the time")
    add("--trajectory", nargs="+", metavar="COL", help="the columns that label trajectories")
    add("--columns", nargs="+", metavar="COL", help="of the state; default: all other numbers")
    add("--inputs", nargs="+", metavar="COL", help="the columns of inputs or parameters")
    add("--axes", default="ntd", help="order of trajectory, time and column; nt: a run to a line")
    add("--sheet", nargs="+", metavar="NAME", help="of a workbook, if several hold tables")
    add("--variable", nargs="+", metavar="NAME", help="the samples in a .mat, .h5 or .npz file")
    add("--dayfirst", action=BooleanOptionalAction, help="how to read dates like 01/02/2024")
