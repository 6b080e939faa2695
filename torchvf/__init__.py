"""Recover the vector field of ``y' = f(y)`` from noisy trajectories."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `torchvf --help` does not wait for torch, and
# `import torchvf` never loads Lightning, pandas or matplotlib.
_HOMES = {
    "Trajectories": "data.trajectories",
    "Field": "fields.base",
    "Report": "fields.report",
    "load": "fields.storage",
    "KNNField": "estimators.knn.field",
    "SmoothField": "estimators.smooth.field",
    "ParametricField": "estimators.parametric.field",
    "warm_start": "neural.warm",
    "FieldRegularizer": "neural.regularizer",
    "ResidualField": "neural.fields",
    "NetworkField": "neural.fields",
    "MLP": "neural.mlp",
    "NeuralODE": "neural.ode",
    "TrajectoryDataModule": "neural.datamodule",
    "WarmStart": "neural.callback",
    "fixed_points": "analysis.equilibria",
    "lyapunov_exponents": "analysis.lyapunov",
    "limit_cycle": "analysis.cycles",
    "bifurcation": "analysis.bifurcations",
    "divergence": "analysis.derivatives",
    "curl": "analysis.derivatives",
}
_MODULES = ("plot", "systems")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
