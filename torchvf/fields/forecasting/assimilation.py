"""The paths that best explain noisy windows under a field, by iterated Kalman smoothing.

A path follows the field up to a random walk: the diffusion, and the field's own errors. How strong
that walk is, and how strong the noise, is judged for each window by likelihood: a history that the
field explains is averaged over its whole length, and one that it does not is only smoothed.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.forecasting.background import Background
from torchvf.fields.rollout import oriented, solve
from torchvf.inference.statespace import Flow, Linearised, StateSpace, gauss_newton
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman, reduced_sensor
from torchvf.numerics.neighbors import nearest

MAX_ROUNDS = 6  # of linearising; two are usual
SETTLED = 0.05  # of the spread: if no node moved more, the next move would be negligible
LOG_TRUSTS = (-3, 5, 9)  # factors tried on the walk's variance over the noise's, in decades
DECADE_COST = 2.0  # in −2 log p, for each decade between a window's walk and the fit's
NOISE_MEMORIES = (10.0, 0.5)  # cells' worth of belief in the fit's noise level: usual, and broken
BREAK_COSTS = (0.0, 8.0)  # in −2 log p: few histories come from another instrument than the fit's
PROBE = 0.02  # of the spread: a difference this wide sees the field's slope, not its roughness
EXACT_RANK = 16  # with more components, slopes are read at the nearest anchor and shared
TOLERANCE, MAX_STEPS = 1e-4, 32  # for the solver, from one node to the next


class Windows(NamedTuple):
    """``W`` windows of ``L`` nodes; padding repeats the last time, with weight zero."""

    t: Tensor  # (W, L)
    y: Tensor  # (W, L, D) whitened; zero where missing
    weight: Tensor  # (W, L, D)
    u: Tensor  # (W, L, U); U may be 0
    cells: Tensor  # (W,) independent readings


class Paths(NamedTuple):
    states: Tensor  # (W, L, D) whitened
    covariance: Tensor  # (W, r, r) of the last state's components
    noise: Tensor  # (W,) the noise's variance over the fit's
    walk: Tensor  # (W,) the walk's variance over the fit's


@dataclass(frozen=True, kw_only=True)
class History(StateSpace):
    """The state-space model of a user's windows, whose states are the background's components.

    Any field may meet any sampling here, so the flow comes from the solver.
    """

    background: Background
    prior: Gaussian
    sensor: Tensor  # (W, L, r, r)
    reading: Tensor  # (W, L, r)
    rest: Tensor  # (W, L, D) what the components cannot hold of the states
    trust: Tensor  # (W,) a factor on the walk's variance

    def whole(self, path: Tensor) -> Tensor:
        return path @ self.background.basis.T + self.rest

    def flow(self, nodes: Nodes) -> Flow:
        background, states, moving = self.background, self.whole(nodes.x), nodes.t.diff() > 0
        slopes = _slopes(background, states.flatten(0, 1), nodes.u.flatten(0, 1))
        slopes = slopes.unflatten(0, nodes.t.shape)
        generator = (slopes[:, 1:] + slopes[:, :-1]) * nodes.steps[..., None] / 2
        t, u = (torch.stack([a[:, :-1][moving], a[:, 1:][moving]], 1) for a in (nodes.t, nodes.u))
        ends = nodes.x[:, :-1].clone()
        ends[moving] = _follow(background, states[:, :-1][moving], t, u, False) @ background.basis
        identity = torch.eye(ends.shape[2]).to(ends).expand_as(generator)
        return Flow(nodes, generator, generator.matrix_exp(), identity, ends - nodes.x[:, 1:])

    def process(self, flow: Flow) -> Tensor:
        background, nodes, states = self.background, flow.nodes, self.whole(flow.nodes.x)[:, :-1]
        rate = background.doubt(states)[..., None, None] * background.walk
        if background.has_kicks:
            kicks = background.diffusion(states.flatten(0, 1), nodes.u[:, :-1].flatten(0, 1))
            kicks, half = kicks.view_as(rate), (flow.generator / 2).matrix_exp()
            middle = half @ kicks @ half.mT
            rate = rate + (kicks + 4 * middle + half @ middle @ half.mT) / 6
        return (nodes.steps * self.trust[:, None, None])[..., None] * rate

    def observe(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        return self.sensor, self.reading - (self.sensor @ nodes.x[..., None])[..., 0]

    def start(self, nodes: Nodes) -> Gaussian:
        return Gaussian(self.prior.mean - nodes.x[:, 0], self.prior.covariance)

    def moved(self, nodes: Nodes, shift: Tensor) -> Nodes:
        return replace(nodes, x=nodes.x + shift.where(shift.isfinite().all((1, 2), True), 0))


def assimilate(background: Background, windows: Windows) -> Paths:
    """Gauss-Newton steps from a plain smoothing, until the windows have settled."""
    t, y, weight, u, cells = windows
    model, path, covariance = _first_guess(background, windows)
    unexplained = (weight * (y - model.rest) ** 2).sum((1, 2)) - model.reading.square().sum((1, 2))
    noise, walk = path.new_ones(2, len(path))
    earlier = torch.full_like(path, torch.inf)

    def update(linear: Linearised) -> Linearised | None:
        nonlocal earlier, covariance, noise, walk
        moves = ((linear.nodes.x - earlier) / background.lengths).square().sum(2)
        if moves.max() < SETTLED**2 * len(background.unit):
            return None
        linear, earlier = linear.with_noise(model), linear.nodes.x
        trust, scale = _likeliest_scales(linear, unexplained, cells)
        linear = linear.with_noise(replace(model, trust=trust))
        # Where the linearised flow overflows, the round before stands.
        spread = linear.kalman.last_covariance
        sound = (spread.sum((1, 2)) + scale).isfinite()
        covariance = spread.where(sound[:, None, None], covariance)
        noise, walk = scale.where(sound, noise), (trust * scale).where(sound, walk)
        return linear

    nodes = Nodes(t, torch.ones_like(t), weight, y, path, path, u, torch.arange(len(t)))
    path = gauss_newton(Linearised(model, nodes), update, MAX_ROUNDS).nodes.x
    return Paths(model.whole(path), covariance * noise[:, None, None], noise, walk)


def _first_guess(background: Background, windows: Windows) -> tuple[History, Tensor, Tensor]:
    """The model, paths that know only how fast the data move, and their last covariance."""
    t, y, weight, *_ = windows
    field, basis = background.field, background.basis
    prior, precision = background.prior(y[:, 0], weight[:, 0]), background.precision(weight)
    sensor, reading = reduced_sensor(precision, (weight * y) @ basis)
    walk = (background.variances + background.lengths**2 / 10).diag()
    process = 2 * (t.diff() * field.chart.rate)[..., None, None] ** 2 * walk
    still = Kalman(prior, torch.eye(len(walk)).to(y).expand_as(process), process, sensor)
    path = still.smooth(reading, torch.zeros_like(reading[:, 1:]))
    rest = _off_subspace(background, windows, path)
    _bridge(background, windows, path, rest)
    model = History(
        field.chart,
        field,
        background.unit,
        background=background,
        prior=prior,
        sensor=sensor,
        reading=reduced_sensor(precision, (weight * (y - rest)) @ basis)[1],
        rest=rest,
        trust=torch.ones_like(t[:, 0]),
    )
    return model, path, still.last_covariance


def _latest_seen(windows: Windows) -> Tensor:
    """``(W, L)``: the last node, up to each, that holds an observation; −1 before the first."""
    nodes = torch.arange(windows.t.shape[1], device=windows.t.device)
    return torch.where(windows.weight.any(2), nodes, -1).cummax(1).values


def _off_subspace(background: Background, windows: Windows, path: Tensor) -> Tensor:
    """What the basis cannot hold of the observations, as far as it persists and is not noise."""
    rest = (windows.y - path @ background.basis.T) * (windows.weight > 0)
    rest = rest - rest @ background.basis @ background.basis.T
    held = rest.take_along_dim(_latest_seen(windows).clamp(min=0)[..., None], 1)
    share = (rest[:, 1:] * held[:, :-1]).sum((1, 2)) / rest[:, 1:].square().sum((1, 2))
    return held * share.nan_to_num().clamp(0, 1)[:, None, None]


def _bridge(background: Background, windows: Windows, path: Tensor, rest: Tensor) -> None:
    """Follow the field across nodes without observations, where a straight line would mislead."""
    latest = _latest_seen(windows)
    depth = (torch.arange(latest.shape[1], device=latest.device) - latest) * (latest >= 0)
    depth[:, 1:] *= windows.t.diff() > 0
    for level in range(1, int(depth.max()) + 1):
        window, node = (depth == level).nonzero().T
        pairs = window[:, None], torch.stack([node - 1, node], 1)
        starts = path[window, node - 1] @ background.basis.T + rest[window, node]
        ends = _follow(background, starts, windows.t[pairs], windows.u[pairs], pull=True)
        path[window, node] = ends @ background.basis


def _follow(background: Background, starts: Tensor, t: Tensor, u: Tensor, pull: bool) -> Tensor:
    """Where whitened ``starts`` (N, D) are after the times (N, 2), under inputs (N, 2, U)."""
    field, x = background.field, background.states(starts)
    inputs = u.to(x) if u.shape[2] else None
    ends = solve(field, oriented(field, pull), x, t, inputs, TOLERANCE, MAX_STEPS).states[:, 1]
    return torch.where(ends.isnan(), starts, background.whiten(ends))


def _slopes(background: Background, states: Tensor, u: Tensor) -> Tensor:
    """The field's derivatives ``(N, r, r)`` in components, by forward differences."""
    basis, shared = background.basis, torch.arange(len(states), device=states.device)
    if basis.shape[1] > EXACT_RANK and not u.numel():
        closest = nearest(states @ basis, background.anchors @ basis, 1)[:, 0]
        sites, shared = closest.unique(return_inverse=True)
        states = background.anchors[sites]

    def velocity(shift: Tensor | float) -> Tensor:
        x = background.states(states + shift)
        return background.field(x, u=u if u.numel() else None, pull=False) / background.unit @ basis

    probes = PROBE * background.lengths
    moved = torch.stack([velocity(shift) for shift in (basis * probes).T], 2)
    return ((moved - velocity(0.0)[..., None]) / probes)[shared]


def _likeliest_scales(linear: Linearised, rest: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Factors ``(W,)`` on the walk's variance, and then on all variances, that fit the best.

    ``rest`` is each window's squared miss outside the components, over its ``cells``.
    """
    trusts = torch.logspace(*LOG_TRUSTS).to(rest)[:, None]

    def tiled(values: Tensor) -> Tensor:
        return values.expand(len(trusts), *values.shape).flatten(0, 1)

    model, (sensor, miss) = linear.model, map(tiled, linear.observation)
    process = (model.process(linear.flow) * trusts[..., None, None, None]).flatten(0, 1)
    start = Gaussian(*map(tiled, model.start(linear.nodes)))
    kalman = Kalman(start, tiled(linear.flow.transition), process, sensor)
    misfit = kalman.innovations(miss, tiled(linear.forcing)[..., None]).square().sum((1, 2, 3))
    misfit, volume = misfit.view(len(trusts), -1) + rest, kalman.volume.view(len(trusts), -1)
    memory, toll = misfit.new_tensor([NOISE_MEMORIES, BREAK_COSTS])[..., None, None]
    noise = (misfit.clamp(min=0) + memory) / (cells + memory)
    cost = volume + (cells + memory) * noise.log() + DECADE_COST * (trusts * noise).log10().abs()
    best = (cost + toll).nan_to_num(nan=torch.inf).flatten(0, 1).argmin(0)
    return trusts[best % len(trusts), 0], noise.flatten(0, 1).gather(0, best[None])[0]
