"""Least squares for the few parameters of a module that belong to none of torch's layers.

Such parameters have any size and are often tied closely to each other, which suits a Gauss-Newton
method and defeats a descent with steps of a set length.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

MOST = 128  # of them: each costs a backward pass in every iteration
PRIOR = 3e-4  # the error that is worth an e-fold move: it only settles what the field leaves open
EVALUATIONS = 200  # enough to cross many decades


def physical_parameters(net: nn.Module) -> list[Tensor]:
    """The free parameters outside torch's own layers, if they are few."""
    lists = nn.ParameterList | nn.ParameterDict
    stock = [m for m in net.modules() if _is_stock(m) and not isinstance(m, lists)]
    weights = {p for module in stock for p in module.parameters(recurse=False)}
    found: list[Tensor] = [p for p in net.parameters() if p.requires_grad and p not in weights]
    return found if sum(p.numel() for p in found) <= MOST else []


def fit_parameters(parameters: list[Tensor], misses: Callable[[], Tensor]) -> None:
    """Move ``parameters`` to where the RMS of ``misses()`` is least."""
    from scipy.optimize import least_squares

    start = _array(torch.cat([p.flatten() for p in parameters]))
    unit = np.maximum(np.abs(start), 1)

    def at(values: np.ndarray) -> Tensor:
        parts = torch.from_numpy(values).split([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.detach().copy_(part.view(parameter.shape))
        found = misses().flatten()
        return found / len(found) ** 0.5

    def residuals(values: np.ndarray) -> np.ndarray:
        return np.concatenate([_array(at(values)), PRIOR * np.arcsinh((values - start) / unit)])

    def jacobian(values: np.ndarray) -> np.ndarray:
        prior = np.diag(PRIOR / np.hypot(values - start, unit))
        return np.concatenate([_array(_jacobian(at(values), parameters).nan_to_num()), prior])

    at(least_squares(residuals, start, jacobian, x_scale="jac", max_nfev=EVALUATIONS, ftol=1e-4).x)


def _jacobian(outputs: Tensor, parameters: list[Tensor]) -> Tensor:
    """``(N, P)``, a column at a time, as derivatives of a backward pass, which any module has."""
    probe = torch.zeros_like(outputs, requires_grad=True)
    found = torch.autograd.grad(
        outputs, parameters, probe, create_graph=True, materialize_grads=True
    )
    entries = torch.cat([part.flatten() for part in found]) + 0 * probe[0]
    return torch.stack([torch.autograd.grad(e, probe, retain_graph=True)[0] for e in entries], 1)


def _is_stock(module: nn.Module) -> bool:
    kinds = [kind for kind in type(module).__mro__ if kind is not nn.Module]
    return any(kind.__module__.startswith("torch.nn.") for kind in kinds)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
