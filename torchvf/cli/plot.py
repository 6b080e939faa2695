"""``torchvf plot``."""

from argparse import Namespace
from pathlib import Path

from matplotlib.figure import Figure

from torchvf import plot
from torchvf.analysis.bifurcations import bifurcation
from torchvf.cli.tables import given_values, read_data
from torchvf.data.trajectories import Trajectories
from torchvf.data.writing import check_target, replacing
from torchvf.fields.base import Field
from torchvf.fields.storage import load
from torchvf.plot.page import SHAPE, SIZE

SUFFIXES = (".png", ".pdf", ".svg")
PANEL, DPI = (6.4, 5.6), 130  # inches, with room for the legend


def run(arguments: Namespace) -> None:
    kind, paths, columns = arguments.kind, arguments.data or [], arguments.show
    check_figure_target(arguments.output, [arguments.field, *paths])
    field = load(arguments.field)
    u = arguments.u
    u = u if kind == "bifurcation" else given_values(u, field.layout.input_names, "--u")
    data = read_data(paths, arguments, field.layout)[0] if paths else None
    figure = Figure(SIZE if kind == "diagnostics" else PANEL, layout="constrained")
    if kind == "portrait":
        plot.portrait(field, data, u=u, columns=columns, ax=figure.subplots())
    elif kind == "bifurcation":
        diagram, columns = bifurcation(field, arguments.along, u=u), columns or [0]
        for column, ax in zip(columns, figure.subplots(len(columns), squeeze=False), strict=True):
            plot.bifurcation(diagram, column=column, ax=ax[0])
    elif kind not in ("forecast", "diagnostics"):
        getattr(plot, kind)(field, u=u, columns=columns, ax=figure.subplots())
    elif data is None or u is not None:
        raise ValueError(f"--kind {kind} needs trajectories as --data, and takes no --u")
    elif kind == "diagnostics":
        plot.diagnostics(field, data, columns=columns, axes=figure.subplots(*SHAPE))
    else:
        columns = columns or field.layout.observed[:2]
        for column, ax in zip(columns, figure.subplots(len(columns), squeeze=False), strict=True):
            plot.backtest(field, data, column=column, ax=ax[0])
    _save(figure, arguments.output)
    print(f"Wrote {arguments.output}.")


def check_figure_target(path: Path, inputs: list[Path] | None = None) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot write a figure to {path}: end its name in {', '.join(SUFFIXES)}")
    check_target(path, inputs or ())


def save_portrait(field: Field, path: Path, data: Trajectories | None = None) -> None:
    figure = Figure(PANEL, layout="constrained")
    plot.portrait(field, data, ax=figure.subplots())
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=DPI)
