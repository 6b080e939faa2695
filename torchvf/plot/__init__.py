"""Figures of a field. Each function draws on the axes that it is given, or on new ones."""

from torchvf.plot.maps import portrait, uncertainty
from torchvf.plot.page import diagnostics
from torchvf.plot.series import backtest, forecast

__all__ = ["backtest", "diagnostics", "forecast", "portrait", "uncertainty"]
