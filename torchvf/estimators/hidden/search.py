"""The search for a drift: linear starts of rising width, the inputs' timing, and then growth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import torch

from torchvf.estimators.hidden.constants import MIN_RUNS, with_constant
from torchvf.estimators.hidden.growth import Growth
from torchvf.estimators.hidden.moves import (
    gain,
    miss_ahead,
    normalised,
    pruned,
    restated,
    settled,
    system_of,
    widened,
    with_columns,
)
from torchvf.estimators.hidden.records import Records
from torchvf.estimators.hidden.subspace import Subspace
from torchvf.estimators.hidden.system import System
from torchvf.inference.collocation import Collocation, halved
from torchvf.inference.parameters import Fit, improve
from torchvf.inference.statespace import MAX_WIDTH, Linearised
from torchvf.model.nodes import Nodes
from torchvf.model.timing import Timing

MAX_HIDDEN = 8
READINGS = 3000  # on which the search runs
ROUNDS = 14  # of growth
SLACK = (
    0.05  # as in `StateSpace`: enough to steady the paths of a free run, too little to steer them
)
FIRST_KICKS = 0.3  # of a variable's size, over one radian of the motion
UNEXPLAINED = 0.5  # of the readings' spread: inputs that leave more do not set the motion
REAL_KICKS = 20.0  # in −2 log p: kicks that gain less are dropped
FREER = 0.7  # of the squared miss of a run ahead: what a fit without kicks must reach
RIVALS, RIVALRY = 3, 0.8  # widths that grow on, if within this of the best in log squared miss
COARSE = 0.5  # radians of the motion in one step
WHITE = 1.1  # a `Fit.redundancy` below which the misses hold nothing more to explain


class Found(NamedTuple):
    fit: Fit
    timing: Timing | None


@dataclass(frozen=True)
class Search:
    records: Records
    hidden: int | None  # how many variables; by default, as many as the data call for

    @property
    def halvings(self) -> int:
        """Whether unread nodes go between the readings, lest terms make up for coarse steps."""
        return int(self.records.chart.rate * self.records.chart.step > COARSE)

    def run(self) -> Found:
        fit, timing = self._grown()
        return Found(pruned(fit, linear=True), timing)

    def _grown(self) -> Found:
        timing = self._first_timing()
        nodes = self.sample(timing)
        subspace, measured = Subspace(nodes, self.records.chart), nodes.y.shape[2]
        has_runs = len(self.records.data) >= MIN_RUNS
        widest = min(measured + MAX_HIDDEN, MAX_WIDTH)
        widths = range(measured, min(widest, subspace.most) + 1)
        if self.hidden is not None:  # the last variable may be a constant
            widest = measured + self.hidden
            widths = range(widest - has_runs, min(widest, subspace.most) + 1)
        if not widths or widest > MAX_WIDTH or (widths[-1] < widest and self.hidden):
            raise ValueError(
                f"expected at most {max(min(subspace.most, MAX_WIDTH) - measured, 0)} hidden "
                f"variables, as these columns and trajectories allow, got {self.hidden}; are the "
                "trajectories too short?"
            )
        growing = Growth(torch.Generator().manual_seed(self.records.seed), widest, has_runs)
        if timing is not None:
            ranked = _ranked(self._driven(timing, widths, growing))
            spread = nodes.y[nodes.valid].std(0).norm()
            if ranked[0].fit.model.noise[:measured].norm() < UNEXPLAINED * spread:
                close = [each for each in ranked[:RIVALS] if _is_close(ranked[0].fit, each.fit)]
                found = _ranked(
                    (self._further(each, growing, ROUNDS // 4) for each in close), RIVALS
                )[0]
                return self._further(found, growing, ROUNDS)
        growing = replace(growing, adds_states=False)
        starts = (self.start(subspace.system(width), nodes, FIRST_KICKS) for width in widths)
        fits = (self._filled(growing.grown(fit, ROUNDS)) for fit in starts)
        found = _ranked(Found(without_idle_kicks(fit), timing) for fit in fits)[0]
        return found._replace(fit=_freed(found.fit, growing))

    def _further(self, found: Found, growing: Growth, rounds: int) -> Found:
        return self._retimed(found._replace(fit=growing.grown(found.fit, rounds)))

    def _filled(self, fit: Fit) -> Fit:
        """With a constant, if the user asked for a variable more than the fit has found."""
        system = system_of(fit)
        lacks = self.hidden is not None and system.width < system.measured + self.hidden
        return (with_constant(fit) or widened(fit)) if lacks else fit

    def sample(self, timing: Timing | None) -> Nodes:
        """The windows to search on: without the held-out ones, if enough are left."""
        nodes, train, _ = self.records.windows(timing)
        wanted = READINGS // min(nodes.y.shape[2], 2)
        return (train if train.count > wanted else nodes).thinned(wanted)

    def start(self, system: System, nodes: Nodes, kicks: float) -> Fit:
        """A linear system, fitted with ``kicks`` that the likelihood may change, or with none."""
        records = self.records
        noise = records.noise if kicks else nodes.y[nodes.valid].std(0).clamp(min=1e-3) / 3
        model = Collocation(
            records.chart,
            system.drift,
            torch.cat([noise, noise.mean().repeat(len(system.defining))]),
            SLACK,
            sensors=torch.arange(len(noise), device=noise.device),
            kicks=torch.full_like(system.table[0], kicks * system.rate**0.5),
            limits=records.limits,
        )
        nodes = with_columns(nodes, nodes.x.new_zeros(*nodes.t.shape, len(system.defining)))
        nodes = halved(nodes) if self.halvings else nodes
        fit = Fit(system.parameters, Linearised(model, nodes), bool(kicks), not kicks)
        return normalised(settled(normalised(with_gains(on_paths(fit, 1)))))

    def _first_timing(self) -> Timing | None:
        """An input that rests between its changes is held, until a fit says otherwise."""
        data = self.records.data
        if data.u is None:
            return None
        held = (data.u.diff(dim=0) != 0).double().mean(0) < 0.5
        return Timing(held=held, delay=torch.zeros_like(held).to(data.t))

    def _driven(self, timing: Timing, widths: range, growing: Growth) -> Iterator[Found]:
        """For each width, the best linear start after its first monomials and its timing.

        Those come before the choice of a width, since a linear fit's misses hide the faster modes.
        """
        chart, nodes = self.records.chart, self.sample(timing)
        subspace = Subspace(nodes, chart)
        lags = timing.delay.new_tensor([subspace.dead_time(i) for i in range(subspace.inputs)])
        options = [(timing, nodes, subspace)]
        if (lags > 2 * nodes.step).any():
            late = Timing(held=timing.held, delay=(lags / chart.step).round() * chart.step)
            options.append((late, nodes := self.sample(late), Subspace(nodes, chart)))
        tracks = [self._linear(*option) for option in options]
        for width in range(nodes.y.shape[2], widths.stop):
            starts = [next(track) for track in tracks]
            if len(starts) == 1 or not gain(starts[0].fit, starts[1].fit) > 0:
                tracks, starts = tracks[:1], starts[:1]  # wider states only need the delay less
            if width in widths:
                fit = self._filled(growing.grown(starts[-1].fit, 1))
                yield self._retimed(starts[-1]._replace(fit=fit))

    def _linear(self, timing: Timing, nodes: Nodes, subspace: Subspace) -> Iterator[Found]:
        """Linear fits of rising width: the subspace start or, if it fails, the last, widened."""
        narrower = None
        for width in count(subspace.measured):
            fit = self.start(subspace.system(width), nodes, 0.0)
            if narrower and not gain(narrower, fit) > 0:
                fit = min(fit, widened(narrower), key=lambda each: each.deviance)
            yield Found(narrower := fit, timing)

    def _retimed(self, found: Found) -> Found:
        """The timing after changes of half a step, for as long as they help."""
        fit, timing = found
        assert timing
        for column in range(len(timing.held)):
            for direction in (1, -1):
                earlier = timing
                while other := _shifted(timing, column, direction, self.records):
                    nodes, system = self.sample(other), system_of(fit)
                    nodes = halved(nodes) if self.halvings else nodes
                    nodes = replace(fit.linear.nodes, u=nodes.u, held=nodes.held)
                    trial = settled(on_paths(restated(fit, system, nodes), 1), 4)
                    if not gain(fit, trial) > 10 * fit.redundancy:
                        break
                    fit, timing = trial, other
                if timing is not earlier:
                    break
        return Found(fit, timing)


def _shifted(timing: Timing, column: int, direction: int, records: Records) -> Timing | None:
    """One input later or earlier by half a node, since a hold acts half a step after a ramp."""
    held, delay, step = timing.held.clone(), timing.delay.clone(), records.chart.step
    if records.condenser.width:
        delay[column] += direction * (records.condenser.width / 2 / step).round() * step
    else:
        delay[column] += direction * step * (held[column] == (direction > 0))
        held[column] = ~held[column]
    return Timing(held=held, delay=delay.clamp(min=0)) if delay[column] > -step / 2 else None


def on_paths(fit: Fit, rounds: int = 3) -> Fit:
    """The fit on its own most likely paths."""
    for _ in range(rounds):
        fit = fit.moved(fit.parameters)
    return fit


def without_idle_kicks(fit: Fit) -> Fit:
    """The fit with no kicks at all, if the data do not call for them."""
    still = on_paths(replace(fit.with_noise(kicks=0 * fit.model.kicks), is_causal=False), 1)
    still = settled(still, 5) if still.misfit < 2 else still
    return still if still.deviance < fit.deviance + REAL_KICKS else fit


def _freed(fit: Fit, growing: Growth) -> Fit:
    """The fit grown further on free runs, if those then get clearly better.

    Filtered noise and faint fast modes pass for kicks, but leave no trace in the long run. Real
    kicks do, and then nothing predicts better than the filter that allows for them.
    """
    nodes = fit.linear.nodes
    variance = nodes.y[nodes.valid][:, fit.model.sensors].var(0).mean()
    if not (fit.model.kicks.any() and (missed := miss_ahead(fit)) < UNEXPLAINED**2 * variance):
        return fit
    free = replace(fit, is_causal=False)
    free = free.with_noise(noise=torch.full_like(fit.model.noise, missed**0.5))
    free = improve(on_paths(free, 1), 3).with_noise(kicks=0 * fit.model.kicks)
    free = growing.grown(settled(replace(on_paths(free, 2), runs_free=True)), ROUNDS // 2)
    return free if miss_ahead(free) < FREER * missed else fit


def with_gains(fit: Fit) -> Fit:
    """A linear start with its constants and its inputs' gains, in which its paths are linear."""
    system = system_of(fit)
    is_gain = torch.ones_like(system.free[:, :1])
    is_gain[1 : 1 + system.arguments - system.inputs] = False
    gains = replace(system, free=system.free & is_gain)
    values = fit.moments(gains.parameters, fit.misfit).ridge()[:, 0]
    return on_paths(fit.moved(replace(gains.with_values(values), free=system.free).parameters))


def _ranked(options: Iterator[Found], patience: int = 2) -> list[Found]:
    """The best first. It stops when several in a row fail, or nothing is left to explain."""
    tried, failures = [best := next(options)], 0
    while failures < patience and (found := next(options, None)):
        best, failures = (found, 0) if gain(best.fit, found.fit) > 0 else (best, failures + 1)
        failures += patience * (best.fit.redundancy < WHITE and not best.fit.model.kicks.any())
        tried.append(found)
    others = sorted(
        (each for each in tried if each is not best),
        key=lambda each: (
            each.fit.deviance + RIVALRY * each.fit.count * system_of(each.fit).width / 2
        ),
    )
    return [best, *others]


def _is_close(best: Fit, other: Fit) -> bool:
    return other.deviance - best.deviance < RIVALRY * best.count
