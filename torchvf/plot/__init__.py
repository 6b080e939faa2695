"""Figures of a field. Each function draws on the axes that it is given, or on new ones."""

from torchvf.plot.branches import bifurcation
from torchvf.plot.links import links
from torchvf.plot.maps import portrait
from torchvf.plot.page import diagnostics
from torchvf.plot.regions import basins
from torchvf.plot.series import backtest, forecast
from torchvf.plot.spread import diffusion, uncertainty

__all__ = [
    "backtest",
    "basins",
    "bifurcation",
    "diagnostics",
    "diffusion",
    "forecast",
    "links",
    "portrait",
    "uncertainty",
]
