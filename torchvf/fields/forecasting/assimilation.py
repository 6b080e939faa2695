"""The paths that best explain noisy windows under a field, by iterated Kalman smoothing.

A path follows the field up to a random walk. How strong that walk is, and how strong the noise, is
judged for each window by likelihood: a history that the field explains is averaged over its whole
length, and one that it does not is only smoothed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.forecasting.beliefs import Beliefs
from torchvf.fields.rollout import oriented, solve
from torchvf.numerics.filtering import Chain, Gaussian, filter_chain, smooth_chain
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

    def take(self, rows: Tensor) -> "Windows":
        return Windows(*(part[rows] for part in self))


class Paths(NamedTuple):
    states: Tensor  # (W, L, D) whitened
    covariance: Tensor  # (W, r, r) of the last state's components
    noise: Tensor  # (W,) the noise's variance over the fit's
    walk: Tensor  # (W,) the walk's variance over the fit's


def assimilate(beliefs: Beliefs, windows: Windows) -> Paths:
    """Gauss-Newton steps from a plain smoothing, until each window has settled."""
    chain = _still_chain(beliefs, windows)
    path, covariance = smooth_chain(chain)
    rest = _off_subspace(beliefs, windows, path)
    windows = windows._replace(y=windows.y - rest)
    _bridge(beliefs, windows, path, rest)
    noise, walk = path.new_ones(2, len(path))
    rows = torch.arange(len(path), device=path.device)
    for _ in range(MAX_ROUNDS):
        some = windows.take(rows)
        start = Gaussian(*(part[rows] for part in chain.start))
        linear = _linearise(beliefs, some, path[rows], rest[rows], start, chain.precision[rows])
        trust, scale = _likeliest_scales(linear, some)
        better, spread = smooth_chain(linear._replace(level=linear.level * trust[:, None]))
        # Where the linearised flow overflows, the round before stands.
        sound = (better.sum((1, 2)) + spread.sum((1, 2)) + scale).isfinite()
        rows, better = rows[sound], better[sound]
        moves = ((better - path[rows]) / beliefs.lengths).square().sum(2).amax(1)
        path[rows], covariance[rows] = better, spread[sound]
        noise[rows], walk[rows] = scale[sound], (trust * scale)[sound]
        rows = rows[moves > SETTLED**2 * len(beliefs.unit)]
        if not len(rows):
            break
    return Paths(path @ beliefs.basis.T + rest, covariance * noise[:, None, None], noise, walk)


def _still_chain(beliefs: Beliefs, windows: Windows) -> Chain:
    """A chain that knows only how fast the data move."""
    t, y, weight, _ = windows
    rank = len(beliefs.variances)
    return Chain(
        beliefs.prior(y[:, 0], weight[:, 0]),
        torch.eye(rank).to(y).expand(len(t), t.shape[1] - 1, -1, -1),
        y.new_zeros(len(t), t.shape[1] - 1, rank),
        (beliefs.variances + beliefs.lengths**2 / 10).diag(),
        2 * (t.diff() * beliefs.field.chart.rate) ** 2,
        beliefs.precision(weight),
        (weight * y) @ beliefs.basis,
    )


def _latest_seen(windows: Windows) -> Tensor:
    """``(W, L)``: the last node, up to each, that holds an observation; −1 before the first."""
    nodes = torch.arange(windows.t.shape[1], device=windows.t.device)
    return torch.where(windows.weight.any(2), nodes, -1).cummax(1).values


def _off_subspace(beliefs: Beliefs, windows: Windows, path: Tensor) -> Tensor:
    """What the basis cannot hold of the observations, as far as it persists and is not noise."""
    rest = (windows.y - path @ beliefs.basis.T) * (windows.weight > 0)
    rest = rest - rest @ beliefs.basis @ beliefs.basis.T
    held = rest.take_along_dim(_latest_seen(windows).clamp(min=0)[..., None], 1)
    share = (rest[:, 1:] * held[:, :-1]).sum((1, 2)) / rest[:, 1:].square().sum((1, 2))
    return held * share.nan_to_num().clamp(0, 1)[:, None, None]


def _bridge(beliefs: Beliefs, windows: Windows, path: Tensor, rest: Tensor) -> None:
    """Follow the field across nodes without observations, where a straight line would mislead."""
    latest = _latest_seen(windows)
    depth = (torch.arange(latest.shape[1], device=latest.device) - latest) * (latest >= 0)
    depth[:, 1:] *= windows.t.diff() > 0
    for level in range(1, int(depth.max()) + 1):
        window, node = (depth == level).nonzero().T
        pairs = window[:, None], torch.stack([node - 1, node], 1)
        starts = path[window, node - 1] @ beliefs.basis.T + rest[window, node]
        ends = _flow(beliefs, starts, windows.t[pairs], windows.u[pairs], pull=True)
        path[window, node] = ends @ beliefs.basis


def _flow(beliefs: Beliefs, starts: Tensor, t: Tensor, u: Tensor, pull: bool) -> Tensor:
    """Where whitened ``starts`` (N, D) are after the times (N, 2), under inputs (N, 2, U)."""
    field, x = beliefs.field, beliefs.states(starts)
    inputs = u.to(x) if u.shape[2] else None
    ends = solve(field, oriented(field, pull), x, t, inputs, TOLERANCE, MAX_STEPS).states[:, 1]
    return torch.where(ends.isnan(), starts, beliefs.whiten(ends))


def _linearise(
    beliefs: Beliefs,
    windows: Windows,
    path: Tensor,
    rest: Tensor,
    start: Gaussian,
    precision: Tensor,
) -> Chain:
    """The field's flow from node to node, without the pull, to first order about ``path``."""
    t, y, weight, u = windows
    states, steps = path @ beliefs.basis.T + rest, t.diff()
    moving = steps > 0
    slopes = _slopes(beliefs, states.flatten(0, 1), u.flatten(0, 1)).unflatten(0, t.shape)
    transition = ((slopes[:, 1:] + slopes[:, :-1]) * steps[..., None, None] / 2).matrix_exp()
    t, u = (torch.stack([part[:, :-1][moving], part[:, 1:][moving]], 1) for part in (t, u))
    ends = path[:, :-1].clone()
    ends[moving] = _flow(beliefs, states[:, :-1][moving], t, u, pull=False) @ beliefs.basis
    offset = ends - (transition @ path[:, :-1, :, None])[..., 0]
    level, information = steps * beliefs.doubt(states[:, :-1]), (weight * y) @ beliefs.basis
    return Chain(start, transition, offset, beliefs.diffusion, level, precision, information)


def _slopes(beliefs: Beliefs, states: Tensor, u: Tensor) -> Tensor:
    """The field's derivatives ``(N, r, r)`` in components, by forward differences."""
    basis, shared = beliefs.basis, torch.arange(len(states), device=states.device)
    if basis.shape[1] > EXACT_RANK and not u.numel():
        closest = nearest(states @ basis, beliefs.anchors @ basis, 1)[:, 0]
        sites, shared = closest.unique(return_inverse=True)
        states = beliefs.anchors[sites]

    def velocity(shift: Tensor | float) -> Tensor:
        x = beliefs.states(states + shift)
        return beliefs.field(x, u=u if u.numel() else None, pull=False) / beliefs.unit @ basis

    probes = PROBE * beliefs.lengths
    moved = torch.stack([velocity(shift) for shift in (basis * probes).T], 2)
    return ((moved - velocity(0.0)[..., None]) / probes)[shared]


def _likeliest_scales(chain: Chain, windows: Windows) -> tuple[Tensor, Tensor]:
    """Factors ``(W,)`` on the walk's variance, and then on all variances, that fit the best."""
    trusts = torch.logspace(*LOG_TRUSTS).to(chain.level)[:, None]
    misfit, volume = (windows.weight * windows.y**2).sum((1, 2)), torch.zeros_like(trusts)
    for step in filter_chain(chain._replace(level=chain.level * trusts[..., None])):
        misfit, volume = misfit + step.misfit, volume + step.volume
    memory, toll = misfit.new_tensor([NOISE_MEMORIES, BREAK_COSTS])[..., None, None]
    cells = windows.weight.sum((1, 2)) + memory
    noise = (misfit.clamp(min=0) + memory).expand(-1, len(trusts), -1) / cells
    cost = volume + cells * noise.log() + toll + DECADE_COST * (trusts * noise).log10().abs()
    best = cost.nan_to_num(nan=torch.inf).flatten(0, 1).argmin(0)
    return trusts[best % len(trusts), 0], noise.flatten(0, 1).gather(0, best[None])[0]
