"""Changing a fit's system, fitting the change, and judging whether it pays."""

from dataclasses import replace
from math import log
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.hidden.system import System, SystemParameters
from torchvf.estimators.smooth.dictionary import Product
from torchvf.inference.parameters import Fit, calibrate, improve, level
from torchvf.inference.statespace import Linearised
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Kalman
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

START_COST = 3.0  # in −2 log p, of each number in a window's start, for each miss that is alike
HISTORY = 4  # one part in this many of a window places the start of a free run
TOLL = 0.004  # share of the squared miss that a parameter must remove, however many the samples
STATE_TOLL = 0.04  # the same for a hidden variable
PURITY = 0.1  # the same for a term in a rate's equation, which would make it no rate
MAX_NEW = 8  # monomials in one move: a linearisation sees no further
MINOR = 0.1  # a term with a smaller share of a move's gain waits until the large ones are fitted
TRUST = 100.0  # a proposal is damped to a tenth of the prior's spread
STEPS = 10  # of the damped fit, for one move
DECAYS = 0.5, 3.0  # of a new hidden variable, over the system's rate


def system_of(fit: Fit) -> System:
    return cast(SystemParameters, fit.parameters).system


def kicked(system: System) -> list[Tensor]:
    """The columns that share a level of kicks: the measured ones, and the hidden ones that move."""
    columns = torch.arange(system.width - system.constants, device=system.table.device)
    return [group for group in columns.tensor_split([system.measured]) if len(group)]


def settled(fit: Fit, steps: int = STEPS) -> Fit:
    """After damped steps, with the likeliest noise levels; kicks of zero stay so."""
    if fit.model.kicks.any():
        return calibrate(fit, kicked(system_of(fit)), steps // 5, 4)
    return level(improve(fit, steps), [], 1)


def restated(fit: Fit, system: System, nodes: Nodes | None = None) -> Fit:
    """The fit with another system, or on other nodes; new columns get the last one's noise."""
    nodes, model = nodes or fit.linear.nodes, fit.model
    extra = system.width - len(model.noise)
    noise, kicks = (
        torch.cat([part, part[-1:].repeat(extra)]) for part in (model.noise, model.kicks)
    )
    moving = torch.arange(system.width).to(noise) < system.width - system.constants
    slack = torch.as_tensor(model.slack).max() * moving
    model, parameters = (
        replace(model, noise=noise, kicks=kicks * moving, slack=slack),
        system.parameters,
    )
    return replace(fit, parameters=parameters, linear=Linearised(parameters.applied(model), nodes))


def with_columns(nodes: Nodes, states: Tensor) -> Nodes:
    """The nodes with further, unseen columns that are at ``states`` ``(W, L, H)``."""
    room = 0, states.shape[2]
    y, x = (torch.cat([part, states], 2) for part in (nodes.y, nodes.x))
    seen = pad(nodes.seen.expand_as(nodes.y), room)
    return replace(nodes, seen=seen, y=y, x=x, v=pad(nodes.v, room), arrivals=None)


def normalised(fit: Fit) -> Fit:
    """The same fit, with hidden variables about as large as the measured ones."""
    system, nodes = system_of(fit), fit.linear.nodes
    sizes = 2 * nodes.x[nodes.valid].square().mean(0).sqrt().clamp(min=1e-3)
    sizes[: system.measured] = sizes[system.width - system.constants :] = 1
    if sizes.log().abs().max() < 0.3:
        return fit
    fit = restated(fit, system.rescaled(sizes), nodes.on_path(nodes.x / sizes))
    return fit.with_noise(kicks=fit.model.kicks / sizes)


def penalties(system: System, count: float, redundancy: float) -> Tensor:
    """``(P,)``: what each parameter must gain in ``−2 log p``."""
    purity = system.flat(system.rate_rows, 0, 1)
    readings = count / system.measured
    luck = redundancy * (log(max(count / redundancy, 8)) + system.rivals)
    steepness = system.flat(3 ** (system.degrees - 3).clamp(min=0), 1, 1)
    return luck * steepness.sqrt() + readings * (
        TOLL * steepness + PURITY * purity / redundancy**0.5
    )


def gain(old: Fit, new: Fit) -> float:
    """How much better ``new`` is than its parameters cost.

    Without kicks, a wider state also fits more of a lasting miss through the windows' starts.
    So it must do as much better from starts that know only the first part of each window.
    """
    redundancy = (old.redundancy * new.redundancy) ** 0.5
    systems = system_of(old), system_of(new)
    paid = [float(penalties(system, old.count, redundancy).sum()) for system in systems]
    wider, gained = systems[1].width - systems[0].width, old.deviance - new.deviance
    if wider and new.runs_free:
        ahead = old.count * log(miss_ahead(old) / miss_ahead(new))
        gained = min(gained, ahead) if wider > 0 else max(gained, ahead)
    # As the parameters and starts use up the independent readings, each further one is dearer.
    used = len(new.parameters.values) + new.linear.nodes.x[:, 0].numel()
    saved = (paid[0] - paid[1]) / max(1 - used * redundancy / old.count * new.runs_free, 0.4)
    saved = min(saved, 0) if wider > 0 else saved  # a variable must pay for itself
    starts = START_COST * (redundancy - 1) * len(new.linear.nodes) * new.runs_free
    return gained + saved - wider * max(STATE_TOLL * old.count / systems[0].measured, starts)


def miss_ahead(fit: Fit) -> float:
    """The mean squared miss after each window's first part, when only that is read."""
    linear, model = fit.linear, fit.model
    (sensor, miss), first = linear.observation, linear.nodes.t.shape[1] // HISTORY
    early = (torch.arange(miss.shape[1], device=miss.device) < first)[:, None]
    process = model.process(linear.flow)
    kalman = Kalman(
        model.start(linear.nodes), linear.flow.transition, process, sensor * early[..., None]
    )
    left = miss - (sensor @ kalman.predict(miss * early, linear.forcing)[0][..., None])[..., 0]
    squares = left[:, first:].square().nan_to_num(1e30, 1e30).mean((0, 1)) + 1e-12
    return float((squares * model.noise[model.sensors] ** 2).log().mean().exp())


def widened(fit: Fit) -> Fit:
    """The fit with a further hidden variable, in the equation that its paths miss the most."""
    system, nodes = system_of(fit), fit.linear.nodes
    strays = fit.linear.flow.defect.square().sum((0, 1))
    row, wider = (
        max(system.open_rows, key=lambda k: float(strays[k])),
        with_columns(nodes, 0 * nodes.x[..., :1]),
    )
    trials = (settled(restated(fit, system.with_state(row, decay), wider), 3) for decay in DECAYS)
    return normalised(settled(normalised(min(trials, key=lambda trial: trial.deviance))))


def better(fit: Fit, trial: Fit | None) -> Fit:
    return trial if trial and gain(fit, trial) > 0 else fit


def pruned(fit: Fit, linear: bool = False) -> Fit:
    return better(fit, reselected(fit, [], linear))


def reselected(fit: Fit, offers: list[tuple[Product, int]], linear: bool = False) -> Fit | None:
    """The fit with the best subset of its entries and the ``offers``; ``None`` if it has that.

    The ``linear`` terms are left for last: while the misses are large, they hide true ones.
    """
    pool = system_of(fit).offering(offers)
    if offers:
        pool = replace(pool, tuned=torch.ones_like(pool.tuned), passed=torch.ones_like(pool.passed))
        pool.free[len(pool.terms) :, : pool.width - pool.constants] = True
    now, sums = pool.parameters.values, proposal(fit, pool)
    if not sums.gram.isfinite().all():
        return None
    # A ridge keeps its knee and its largest weight, without which it would be no ridge.
    sizes = pad(pool.weights[1:].abs(), (0, 0, 1, 0), value=torch.inf)
    backbone = (pool.degrees < 2) & (pool.table != 0) & ~pool.rate_rows & (not linear)
    kept = pool.flat(backbone, sizes >= sizes[1:].amax(0), 0).bool()
    optional = (~kept).nonzero()[:, 0]
    absolute = _shifted(sums, now * ~kept)
    costs = penalties(pool, fit.count, fit.redundancy)[optional].numpy(force=True)
    start = now[optional].nonzero()[:, 0].tolist()
    rest, most = partialled(absolute, kept), len(start) + MAX_NEW
    chosen = best_subset(rest, 0, costs, [start], most)[0]
    if len(set(chosen) - set(start)) > 1:
        left = [rest.of_columns(some) for some in (start, chosen)]
        total = fit.count * float(
            (left[0].residual(left[0].ridge()) / left[1].residual(left[1].ridge())).log()
        )
        costs = costs + MINOR * max(total, 0) * (now[optional] == 0).numpy(force=True)
        chosen = best_subset(rest, 0, costs, [start], most)[0]
    if chosen == start:
        return None
    forced, kept = kept, kept.index_fill(0, optional[chosen], True)
    values = (now * forced).index_put(
        (kept,), absolute.of_columns(kept).ridge()[:, 0], accumulate=True
    )
    ahead = fit.moved(pool.with_values(values).keeping(kept).parameters)
    ahead = ahead.moved(ahead.parameters)
    if ahead.deviance < fit.deviance + costs[start].sum() / 2 or not now[kept].eq(0).any():
        return settled(ahead)
    return settled(restated(fit, pool.keeping(kept | (now != 0))))


def proposal(fit: Fit, pool: System) -> Moments:
    """The damped regression for a change in the pool's entries."""
    parameters, variance = pool.parameters, fit.misfit * fit.redundancy
    sums = fit.moments(parameters, variance)
    damping = (TRUST * variance / parameters.spread**2) * (parameters.values != 0)
    return replace(sums, gram=sums.gram + damping.diag(), count=sums.count.new_tensor(fit.count))


def _shifted(sums: Moments, now: Tensor) -> Moments:
    """The sums for values in place of their changes from ``now``."""
    cross = sums.cross + sums.gram @ now[:, None]
    return replace(sums, cross=cross, products=sums.products + now[None] @ (sums.cross + cross))


def partialled(sums: Moments, known: Tensor) -> Moments:
    """The sums for the other columns, when the ``known`` ones are fitted along."""
    shared = torch.cat([sums.gram[known][:, ~known], sums.cross[known]], 1)
    taken = shared.T @ replace(sums.of_columns(known), cross=shared).ridge()
    rest = sums.of_columns(~known)
    gram, cross = rest.gram - taken[:-1, :-1], rest.cross - taken[:-1, -1:]
    return Moments(gram, cross, rest.products - taken[-1:, -1:], sums.count)


def on_paths(fit: Fit, rounds: int = 3) -> Fit:
    """The fit on its own most likely paths."""
    for _ in range(rounds):
        fit = fit.moved(fit.parameters)
    return fit
