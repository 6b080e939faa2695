"""`SmoothField` and its parts."""

from torchvf.fields.smooth.field import SmoothField

__all__ = ["SmoothField"]
