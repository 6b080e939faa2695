"""Finding from the data whether each input is held or ramped, and how late it acts.

The states' increments are regressed on smooth functions of the state and on each candidate for
the input over the step. A leaky sum over the data's memory whitens the noise in the increments.
"""

from operator import mul

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.inference.scaling import Blocks
from torchvf.model.terms import Kernels
from torchvf.model.timing import Timing
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import owners, steps

SAMPLES = 8000
COMPONENTS, GAINS = 8, 3  # of the state that are explained, and that an input's gain may depend on
LONGEST_DELAY = 3.0  # in memories: longer ones are aliased in an oscillation
FEEDBACK = 0.05  # where the state sets all but this of an input, lags only echo the sensors' noise
CANDIDATES = 16  # delays in one pass; further passes look between the best and its neighbours
LEAST_GAIN = (
    30.0,
    0.03,
)  # in twice the log likelihood, and for each sample, since the model is crude


def find_timing(data: Trajectories, seed: int) -> Timing | None:
    """``None`` where inputs are absent or constant, or ramp and act at once."""
    if data.u is None or len(data.t) == len(data):
        return None
    blocks = Blocks.of(data, seed).split(SAMPLES)[0]
    data = data.pieces(blocks.starts, blocks.stops)
    evidence = _Evidence(data)
    changes = evidence.u.diff(dim=0)[evidence.inside] != 0
    if not changes.any():
        return None
    # An input that rests between its changes is held, unless the states say otherwise.
    held = changes.any(0) & (changes.double().mean(0) < 0.5)
    lags = torch.zeros_like(held, dtype=torch.int64)
    for column in (changes.any(0) & evidence.is_free).nonzero()[:, 0].tolist():
        lags[column], held[column] = evidence.best(column, lags, held)
    if not (held.any() or lags.any()):
        return None
    return Timing(held=held, delay=lags * steps(data.t, data.offsets).median())


class _Evidence:
    def __init__(self, data: Trajectories) -> None:
        y, u = (_standardised(part) for part in (data.y, data.u))
        owner, filled = owners(data.offsets), y.nan_to_num()
        z = filled @ principal_axes(filled, COMPONENTS)[1]
        self.u, self.first, self.inside = u, data.offsets[owner], owner.diff() == 0
        whole = y.isfinite().double().mean(1) > 0.99
        self.used = (self.inside & whole[1:] & whole[:-1])[:, None]
        self.steps, self.memory = data.t.diff()[:, None], _memory(z, int(data.lengths.median()))
        basis = torch.cat([Kernels.among(z, min(len(z) // 50 + 1, 40), 1.5).basis(z), z], 1)
        basis = torch.constant_pad_nd(basis, (1, 0), 1.0)
        left = u - basis @ Moments.of(basis, u, 0).ridge(1e-8 * len(u))
        self.is_free, basis = left.std(0) > FEEDBACK, (basis[1:] + basis[:-1]) / 2
        self.gains = torch.constant_pad_nd((z[1:] + z[:-1])[:, :GAINS] / 2, (1, 0), 1.0)
        self.basis, self.targets = self._summed(basis * self.steps), self._summed(z.diff(dim=0))

    def best(self, column: int, lags: Tensor, held: Tensor) -> tuple[int, bool]:
        """One input's lag and hold, with the others as given. A change must be clearly better."""
        others = [self._effect(i, lags[i], held[i]) for i in range(len(lags)) if i != column]
        known = torch.linalg.qr(torch.cat([self.basis, *others], 1)).Q
        targets = self.targets - known @ (known.T @ self.targets)

        def costs(candidate: tuple[int, bool]) -> Tensor:
            effect = self._effect(column, *candidate)
            axes = torch.linalg.qr(effect - known @ (known.T @ effect)).Q
            return ((targets - axes @ (axes.T @ targets)).square().sum(0) + 1e-300).log()

        usual = best = 0, bool(held[column])
        low, high, stride = 0, int(LONGEST_DELAY * self.memory), 0
        while stride != 1:
            stride = max(-(-(high - low) // CANDIDATES), 1)
            holds = (best[1],) if stride > 1 else (best[1], not best[1])
            options = [(lag, hold) for hold in holds for lag in range(low, high + 1, stride)]
            best = min([best, *options], key=lambda each: float(costs(each).sum()))
            low, high = max(best[0] - stride, 0), best[0] + stride
        count = float(self.used.sum())
        least = LEAST_GAIN[0] / max(count, 1) + LEAST_GAIN[1]
        simpler = [usual, (0, best[1]), (best[0], usual[1])]
        return next((c for c in simpler if (costs(c) - costs(best)).sum() < least), best)

    def _effect(self, column: int, lag: Tensor | int, held: Tensor | bool) -> Tensor:
        rows = torch.arange(len(self.u), device=self.u.device)
        u = self.u[(rows - lag).maximum(self.first), column, None]
        return self._summed((u[:-1] if held else (u[1:] + u[:-1]) / 2) * self.steps * self.gains)

    def _summed(self, increments: Tensor) -> Tensor:
        count = len(increments)
        leak = (-torch.arange(count).to(increments) / self.memory).exp()[:, None]
        spectra = (torch.fft.rfft(part, 2 * count, 0) for part in (leak, increments * self.used))
        return torch.fft.irfft(mul(*spectra), 2 * count, 0)[:count]


def _standardised(values: Tensor | None) -> Tensor:
    values = torch.as_tensor(values).double()
    values = values - values.nanmean(0)
    return values / values.square().nanmean(0).sqrt().clamp(min=1e-300)


def _memory(z: Tensor, length: int) -> int:
    """The samples after which the states have moved by their spread, beyond the noise."""
    lag, noise = 1, z.diff(dim=0).square().sum(1).median()
    while 8 * lag < length and (z[lag:] - z[:-lag]).square().sum(1).mean() < noise + z.var(0).sum():
        lag = max(lag + 1, round(1.3 * lag))
    return lag
