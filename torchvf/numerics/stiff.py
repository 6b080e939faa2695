"""One row of a stiff system, by LSODA. An explicit solver's steps would be held far too short."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

REVIEW_EVERY = 256  # steps between checks that a row can still arrive within the budget
DOUBT = 9  # budgets by which a row may seem to overrun at its first check; then ever fewer


def is_hopeless(steps: int, budget: int, now: Any, before: Any, span: Any) -> Any:
    """Whether neither the pace since the last check nor the pace so far will reach ``span``."""
    pace = np.maximum((now - before) / REVIEW_EVERY, now / steps)
    return now + pace * (budget - steps) * (1 + DOUBT * REVIEW_EVERY / steps) < span


def solve_stiff(
    f: Callable[[Tensor], Tensor], x0: Tensor, times: np.ndarray, tolerance: Tensor, budget: int
) -> Tensor:
    """States ``(m, D)`` at ``times`` from ``x0`` ``(D,)`` at time zero; NaN from a failure on.

    ``tolerance`` ``(D,)`` bounds each step's error.
    """
    from scipy.integrate import LSODA

    atol = tolerance.double().numpy(force=True)

    def velocities(x: np.ndarray) -> np.ndarray:
        return f(torch.from_numpy(x).to(x0)).numpy(force=True)

    def jacobian(_: float, x: np.ndarray) -> np.ndarray:  # all its columns in one call
        nudges = np.maximum(atol, np.abs(x) * torch.finfo(x0.dtype).eps ** 0.5)
        found = velocities(np.vstack([x, x + np.diag(nudges)]))
        return (found[1:] - found[0]).T / nudges

    start, options = x0.double().numpy(force=True), {"rtol": 1e-13, "atol": atol, "jac": jacobian}
    solver = LSODA(lambda _, x: velocities(x[None])[0], 0, start, times[-1], **options)
    states, done, before = np.full((len(times), len(x0)), np.nan), 0, 0.0
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # NaN tells of a failure
        for steps in range(1, budget + 1):
            solver.step()
            if solver.status == "failed" or not np.isfinite(solver.y).all():
                break
            if solver.t >= times[done]:
                passed = slice(done, done := int(times.searchsorted(solver.t, "right")))
                states[passed] = solver.dense_output()(times[passed]).T
            if solver.status == "finished":
                break
            if steps % REVIEW_EVERY == 0:
                if is_hopeless(steps, budget, solver.t, before, times[-1]):
                    break
                before = solver.t
    return torch.from_numpy(states).to(x0)
