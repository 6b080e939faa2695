"""First guesses from dimensional analysis, and others around them."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Generator, Tensor
from torch.nn.functional import normalize

from torchvf.estimators.parametric.laws import Law
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.posterior import normal
from torchvf.numerics.windows import thin

POINTS = 48  # at which the terms' sizes are read
LOG_SIZES = (0.0, -4.0, 4.0, -10.0, 10.0)  # common to all unknowns: in one, no term overflows
HABIT = 0.03  # pull of a logarithm toward the guess: it decides only what the balance leaves open
DISTINCT = 0.15  # weight of parameters acting unlike each other, as v and K in v s / (K + s) must
ROUNDS = 6  # products of powers balance in one
SCATTER = 1.0  # of the logarithms in a random start
FLIPS = 0.25  # chance of the other sign: most models are written for positive parameters


def balanced(law: Law, chart: Chart, nodes: Nodes, fixed: Tensor) -> Tensor:
    """``(P + H,)``: sizes of the parameters and hidden states, without changing those ``fixed``.

    At these sizes each of them moves every state that it reaches about as fast as the data move.
    That makes a fit all but independent of the user's units.
    """
    guess, count = law.guess.nan_to_num(1.0), len(law.parameters)
    guess = guess.where(guess != 0, 1)
    rows = thin(nodes.count, POINTS)
    x = chart.decode(nodes.x[nodes.valid][rows])
    u = nodes.u[nodes.valid][rows] * chart.input_scale + chart.input_centre
    shapes = (0.3 * normal((len(x), law.layout.hidden), Generator().manual_seed(0), x)).exp()
    nudges = 1 + 1e-4 * torch.eye(len(guess) + 1, len(guess)).to(x)

    def velocity(sizes: Tensor) -> Tensor:
        return law.velocity(torch.cat([x, shapes * sizes[count:], u], 1), sizes[:count])

    def shares(logs: Tensor) -> Tensor:
        """``(P + H + 1, B, D)``: what each unknown adds to the velocity, and then the whole."""
        sizes = guess * (logs * ~fixed).exp()
        moved = torch.vmap(velocity)(sizes * nudges)
        parts = torch.cat([(moved[:-1] - moved[-1]) / 1e-4, moved[-1:]])
        return parts / torch.cat([chart.extent, sizes[count:].abs()]) / chart.rate

    origins = [torch.full_like(guess, size) for size in LOG_SIZES]
    reaches = (torch.vmap(shares)(torch.stack(origins)).abs() > 0).any(2).any(0)
    reaches[count:-1, law.measured :].fill_diagonal_(False)  # no size changes a state's own decay

    def misses(logs: Tensor) -> Tensor:
        parts = shares(logs)
        excess = (parts.square().mean(1)[reaches].log() / 2).nan_to_num(300, 300, -300)
        ways = normalize(parts[:count].flatten(1).nan_to_num(0, 0, 0), eps=1e-300)
        overlaps = ways @ ways.T + 1e-7 * torch.eye(count).to(x)
        alike = torch.linalg.inv_ex(overlaps).inverse.diagonal().log().nan_to_num()
        return torch.cat([excess, DISTINCT * alike, HABIT * logs])

    def slopes(logs: np.ndarray) -> np.ndarray:
        moved = torch.vmap(misses)(x.new_tensor(logs) + (nudges - 1) * 100)
        return ((moved[:-1] - moved[-1]).T / 1e-2).numpy(force=True)

    first = min(origins, key=lambda logs: float(misses(logs).abs().sum())).numpy(force=True)
    found = least_squares(
        lambda logs: misses(x.new_tensor(logs)).numpy(force=True),
        first + 1.0,  # its first step is as long as its start
        slopes,
        x_scale=10.0,
        max_nfev=2 * ROUNDS,
        ftol=1e-2,
    )
    return guess * (x.new_tensor(found.x) * ~fixed).exp()


def starts(
    law: Law, chart: Chart, nodes: Nodes, sizes: Tensor, generator: Generator
) -> Iterator[Tensor]:
    """The user's guess with the rest balanced, the balanced ``sizes``, and random ones for ever."""
    given = law.guess.isfinite()
    if given.any():
        own = sizes if given.all() else balanced(law, chart, nodes, given & (law.guess != 0))
        yield law.guess.where(given, own)
    yield sizes
    while True:
        flips = torch.rand(len(sizes), generator=generator, dtype=torch.float64).to(sizes) < FLIPS
        yield sizes * (SCATTER * normal(sizes.shape, generator, sizes)).exp() * (1 - 2 * flips)
