"""The search for a drift: linear starts of rising width, the inputs' timing, and then growth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import torch

from torchvf.estimators.hidden.constants import MIN_RUNS, with_constant
from torchvf.estimators.hidden.growth import Growth
from torchvf.estimators.hidden.kicks import (
    FIRST_KICKS,
    UNEXPLAINED,
    WHITE,
    freed,
    with_real_kicks,
    without_idle_kicks,
)
from torchvf.estimators.hidden.moves import (
    gain,
    normalised,
    on_paths,
    pruned,
    restated,
    settled,
    system_of,
    widened,
    with_columns,
)
from torchvf.estimators.hidden.rates import with_rates
from torchvf.estimators.hidden.records import Records
from torchvf.estimators.hidden.subspace import Subspace
from torchvf.estimators.hidden.system import System
from torchvf.inference.collocation import Collocation, halved
from torchvf.inference.parameters import Fit
from torchvf.inference.statespace import MAX_WIDTH, Linearised
from torchvf.model.nodes import Nodes
from torchvf.model.timing import Timing
from torchvf.numerics.windows import owners

MAX_HIDDEN = 8
READINGS = 3000  # on which the search runs
ROUNDS = 14  # of growth
SLACK = 0.05  # as in `StateSpace`: it steadies the paths of a free run, but cannot steer them
RIVALS, RIVALRY = 3, 0.8  # widths that grow on, if within this of the best in log squared miss
COARSE = 0.5  # radians of the motion in one step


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
        timing = self._first_timing()
        nodes = self.sample(timing)
        subspace = Subspace(nodes, self.records.chart)
        widths = self._widths(subspace)
        growing = Growth(
            torch.Generator().manual_seed(self.records.seed), widths[-1], self._has_runs
        )
        found = self._on_free_runs(timing, nodes, widths, growing) if timing else None
        if found is None:
            growing = replace(growing, adds_states=False)
            starts = (self.start(subspace.system(width), nodes, FIRST_KICKS) for width in widths)
            fits = (self._filled(growing.grown(fit, ROUNDS)) for fit in starts)
            best = _ranked(Found(without_idle_kicks(fit), timing) for fit in fits)[0]
            found = best._replace(fit=freed(best.fit, growing))
        return found._replace(fit=pruned(with_rates(found.fit), linear=True))

    @property
    def _has_runs(self) -> bool:
        return len(self.records.data) >= MIN_RUNS

    def _widths(self, subspace: Subspace) -> range:
        """Those of the linear starts. Of a given number, the last variable may be a constant."""
        measured, widest = subspace.measured, min(subspace.most, MAX_WIDTH)
        if measured + (self.hidden or 0) > widest:
            raise ValueError(
                f"expected at most {max(widest - measured, 0)} hidden variables, as {measured} "
                f"columns and these trajectories allow, got {self.hidden or True}; are the "
                "trajectories too short?"
            )
        if self.hidden is None:
            return range(measured, min(measured + MAX_HIDDEN, widest) + 1)
        return range(measured + self.hidden - self._has_runs, measured + self.hidden + 1)

    def _on_free_runs(
        self, timing: Timing, nodes: Nodes, widths: range, growing: Growth
    ) -> Found | None:
        """The fit to free runs under the inputs; ``None`` if those do not set the motion."""
        best, *others = _ranked(self._driven(timing, nodes, widths, growing))
        noise = best.fit.model.noise[best.fit.model.sensors]
        if not noise.norm() < UNEXPLAINED * nodes.y[nodes.valid].std(0).norm():
            return None
        rivals = [best, *(each for each in others[: RIVALS - 1] if _is_close(best.fit, each.fit))]
        best = _ranked((self._further(each, growing, ROUNDS // 4) for each in rivals), RIVALS)[0]
        best = self._further(best, growing, ROUNDS)
        return best._replace(fit=with_real_kicks(best.fit, replace(growing, adds_states=False)))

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
        changes = (data.u.diff(dim=0) != 0)[owners(data.offsets).diff() == 0]
        held = changes.any(0) & (changes.double().mean(0) < 0.5)
        return Timing(held=held, delay=torch.zeros_like(held).to(data.t))

    def _driven(
        self, timing: Timing, nodes: Nodes, widths: range, growing: Growth
    ) -> Iterator[Found]:
        """For each width, the best linear start after its first move and its timing.

        Those come before the choice of a width, since a linear fit's misses hide the faster modes.
        """
        chart = self.records.chart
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
