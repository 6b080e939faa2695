"""Shooting at any width: paths and parameters together, by conjugate gradients.

The likelihood is that of a `StateSpace`: paths follow the laws up to a small slack, and the
observations scatter about them. Its filter would cost the cube of the width. Here the Jacobian is
sparse and is only multiplied with, so a step costs what the links need.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchvf.estimators.wide.laws import Law, Root, stepped, table
from torchvf.estimators.wide.paths import Paths, Waves, jacobians
from torchvf.estimators.wide.sample import Sample
from torchvf.numerics.conjugate import conjugate_gradients

SLACK = 0.2  # a larger one biases the values, and a smaller one only takes more iterations
ITERATIONS = 40
TOLERANCE = 1e-4  # of the cost: an iteration that gains less is the last
SETTLED = 0.05  # of the cost: after a round that gains less, another would gain next to nothing
ROUNDS = 6
SHARES = 1.0, 0.5, 0.1  # of a step, that are tried in turn


def shoot(
    laws: Sequence[Law],
    sample: Sample,
    free: bool = True,
    slack: float = SLACK,
    rounds: int = ROUNDS,
) -> tuple[list[Law], Sample]:
    """Gauss-Newton steps on the states and, if they are ``free``, on the laws' values."""
    laws = list(laws)
    for _ in range(rounds):
        paths = Paths(laws, sample, slack)
        shift, step = Linearised(paths, laws, free).solve()
        before = after = paths.cost(laws, sample)
        for share in SHARES:
            moved = sample.moved(share * shift)
            trial = _stepped(laws, share * step, paths, moved) if free else laws, moved
            if (cost := paths.cost(*trial)) < before:
                (laws, sample), after = trial, cost
                break
        if not after < (1 - SETTLED) * before:
            break
    return laws, sample


def _stepped(laws: list[Law], step: Tensor, paths: Paths, sample: Sample) -> list[Law]:
    """Each law with units goes only as far along the step as suits it, or one would stall all."""
    options = [stepped(laws, step)]
    if not any(law.form.units for law in laws):
        return options[0]
    options += [stepped(laws, share * step) for share in (SHARES[-1], 0.0)]
    costs = torch.stack([paths.weighted(option, sample).square().sum((1, 2)) for option in options])
    best = (costs[:, law.outputs].sum(1).nan_to_num(torch.inf).argmin() for law in laws)
    return [options[choice][i] for i, choice in enumerate(best)]


def information(laws: Sequence[Law], sample: Sample) -> Tensor:
    """``(K, P, P)``: each output's share of the precision of its law's values, after shooting."""
    paths = Paths(laws, sample, SLACK)
    waves, misfit = Waves(paths, jacobians(laws, sample)[0]), paths.misses(sample).square()
    design = paths.noise.new_empty(
        max(len(law.form) for law in laws), *misfit.shape, dtype=torch.float32
    ).zero_()
    for outputs, gradient in _gradients(laws, sample):
        design[: len(gradient), outputs] = gradient.float()
    for rows in design:
        rows.copy_(waves.whitened(rows))
    blocks = (block.double() for block in design.flatten(2).transpose(0, 1).split(64))
    variances = (paths.precision * misfit).sum((1, 2), keepdim=True) / sample.windows.count
    return torch.cat([b @ b.mT for b in blocks]) / variances.clamp(min=1) + _priors(laws, sample)


def _gradients(laws: Sequence[Law], sample: Sample) -> Iterator[tuple[Tensor, Tensor]]:
    """Some outputs ``(M,)``, and their velocities' derivatives ``(P, M, W, L)`` over the noise."""
    space = sample.space
    for law in laws:
        for some, at in law.pieces(sample.readings):
            gains = some.gains(space.chart) / space.noise[some.outputs, None, None]
            yield some.outputs, at.gradient(law.form.parameters).mul_(gains)


def _priors(laws: Sequence[Law], sample: Sample) -> Tensor:
    priors = (law.prior(sample.space.rate).diag().expand(len(law), -1, -1) for law in laws)
    return table(laws, list(priors))


class Linearised:
    """The normal equations for a shift of the states, with the best values put in, in float32."""

    def __init__(self, paths: Paths, laws: Sequence[Law], free: bool) -> None:
        self.paths, self.free = paths, free
        self.tightness, self.precision = paths.tightness.float(), paths.precision.float()
        self.jacobian, self.transpose = jacobians(laws, paths.sample)
        self.waves = Waves(paths, self.transpose)
        if free:
            self.root, self.axes = self._parameters(laws)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The shift ``(K, W, L)`` in working coordinates, and the values' step ``(K, P)``."""
        paths, defects = self.paths, self.paths.present.float()
        slope = self.precision * paths.misses(paths.sample).float()
        slope -= self._backward(self._unexplained(defects))
        tolerance = TOLERANCE * slope.numel()
        shift = conjugate_gradients(
            self._curvature, slope, self.waves.smoothed, ITERATIONS, tolerance
        )
        if not self.free:
            return shift * paths.noise, shift[:0]
        white = self._white(defects + self._forward(shift)).to(self.root.matrix)
        return shift * paths.noise, (self.root.matrix @ white[..., None])[..., 0]

    def _parameters(self, laws: Sequence[Law]) -> tuple[Root, Tensor]:
        """The values' root for fixed states, and the defects ``(K, P, rows)`` along its axes."""
        paths, gram = self.paths, _priors(laws, self.paths.sample)

        def designs() -> Iterator[tuple[Tensor, slice, Tensor]]:  # twice, to save their memory
            for outputs, gradient in _gradients(laws, paths.sample):
                rows = paths.windows.apply(paths.means, gradient).mul_(paths.tightness[outputs])
                yield outputs, slice(len(rows)), rows.flatten(2).transpose(0, 1)

        for outputs, used, design in designs():
            gram[outputs, used, used] += design @ design.mT
        root = Root.of(laws, gram)
        axes = self.tightness.new_zeros(*gram.shape[:2], self.tightness[0].numel())
        for outputs, used, design in designs():
            axes[outputs, used] = (root.matrix[outputs, used, used].mT @ design).float()
        return root, axes

    def _white(self, defects: Tensor) -> Tensor:
        return self.root.pooled((defects.flatten(1)[:, None] @ self.axes.mT)[:, 0])

    def _unexplained(self, defects: Tensor) -> Tensor:
        """What the best change of the values leaves of the defects."""
        if not self.free:
            return defects
        return defects - (self._white(defects)[:, None] @ self.axes).view_as(defects)

    def _forward(self, shift: Tensor) -> Tensor:
        return self.paths.defects(shift, self.jacobian(shift)).mul_(self.tightness)

    def _backward(self, defects: Tensor) -> Tensor:
        paths, defects = self.paths, defects * self.tightness
        pulled = self.transpose(paths.windows.apply(paths.means.mT, defects))
        return paths.windows.apply(paths.slopes.mT, defects).sub_(pulled)

    def _curvature(self, shift: Tensor) -> Tensor:
        pushed = self._backward(self._unexplained(self._forward(shift)))
        return pushed.addcmul_(self.precision, shift)
