"""First guesses from dimensional analysis, and others around them."""

from collections.abc import Iterator
from itertools import chain, cycle, islice

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize

from torchvf.estimators.parametric.laws import Law
from torchvf.estimators.parametric.matching import AGREEING, matched, solved
from torchvf.estimators.parametric.problem import Start
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.posterior import normal
from torchvf.numerics.windows import thin

POINTS = 48  # at which the terms' sizes are read
LOG_SIZES = (0.0, -4.0, 4.0, -10.0, 10.0)  # common to all unknowns: in one, no term overflows
HABIT = 0.03  # pull of a logarithm toward the guess: it decides only what the balance leaves open
DISTINCT = 0.15  # weight of parameters acting unlike each other, as v and K in v s / (K + s) must
ROUNDS = 12  # products of powers balance in one
MATCHES = 60  # starts that are matched to velocities, at most
SCATTER = 1.0  # of the logarithms in a random start
MAX_BALANCED = 30  # unknowns: the balance costs the square of their number
PINNED = 0.6  # chance that an unknown stays near its guess, in a start that keeps some
FLIPS = 0.15  # chance of the other sign: most models are written for positive parameters


def balanced(law: Law, chart: Chart, nodes: Nodes, guess: Tensor, fixed: Tensor) -> Tensor:
    """``(P + H,)``: sizes of the parameters and hidden states, without changing those ``fixed``.

    At these sizes each of them moves every state that it reaches about as fast as the data move.
    That makes a fit all but independent of the user's units.
    """
    count, fixed, guess = len(law.parameters), fixed & (guess != 0), guess.where(guess != 0, 1)
    if len(guess) > MAX_BALANCED:
        return guess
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

    first = min(origins, key=lambda logs: float(misses(logs).abs().sum()))
    found = solved(misses, first + 1, x_scale=10.0, max_nfev=ROUNDS)  # from zero it would creep
    return guess * (x.new_tensor(found.x) * ~fixed).exp()


def starts(
    law: Law, chart: Chart, nodes: Nodes, sizes: Tensor, generator: Generator
) -> Iterator[Start]:
    """The user's guess, the best matches, the balanced ``sizes``, and random starts for ever."""
    given, guess = law.guess.isfinite(), law.guess.nan_to_num(1.0)
    still = sizes.new_zeros(2 * law.measured, law.layout.hidden)
    firsts, others = [sizes], _scattered(sizes, guess, generator)
    if given.any():
        own = sizes if given.all() else balanced(law, chart, nodes, guess, given)
        yield Start(guess.where(given, own), still)
    if not law.layout.hidden:
        matches = matched(law, chart, nodes, chain(firsts, islice(others, MATCHES)))
        firsts = [*matches[:AGREEING], sizes]
    yield from (Start(values, still) for values in firsts)
    for values in others:
        values[len(law.parameters) :] *= _chance(0.5, still[0], generator)  # centred, or not
        yield Start(values, normalize(normal(still.shape, generator, sizes), dim=0))


def _scattered(sizes: Tensor, guess: Tensor, generator: Generator) -> Iterator[Tensor]:
    """Every other start keeps some unknowns near their guess, as pure numbers often are."""
    for share in cycle((0.0, PINNED)):
        values = guess.where(_chance(share, sizes, generator) & (guess != 0), sizes)
        signs = 1 - 2 * _chance(FLIPS, sizes, generator)
        yield values * signs * (SCATTER * normal(sizes.shape, generator, sizes)).exp()


def _chance(share: float, like: Tensor, generator: Generator) -> Tensor:
    return torch.rand(len(like), generator=generator, dtype=torch.float64).to(like) < share
