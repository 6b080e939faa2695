"""Finding the laws of a network, where any column may drive any other."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations

import torch
from torch import Tensor

from torchvf.estimators.smooth.discovery import TOLL
from torchvf.estimators.wide.laws import Law
from torchvf.estimators.wide.pooling import canonical, grouped, key_of, settled
from torchvf.estimators.wide.regression import Equation, Regression
from torchvf.estimators.wide.sample import Sample
from torchvf.estimators.wide.screen import Screen
from torchvf.estimators.wide.search import (
    ALL_LINEAR,
    cheapest,
    empty,
    is_complete,
    leading,
    polynomial,
    search,
)
from torchvf.estimators.wide.shooting import shoot
from torchvf.model.forms import OUTER, Form, Parameter, Values, renamed
from torchvf.model.readings import LOGARITHM, PLAIN

BLIND_TOLL = 0.02  # the same while the states are smoothed along no law
BORROWED = 3  # of the commonest equations so far, each of which is tried on the next output
RECAST = 4  # other columns in an equation whose form is tried on other outputs' own arguments
EXPLAINED = 1.3  # times the noise's variance: a start that leaves less needs no search for partners
CONFIRMED = 4  # searches that end where they began: further starts of that shape are only screened
DENSE = 0.6  # a sum that reads this share of the columns reads the others too, if weakly


class Network:
    """The equations found so far, in readings that are standardised once for all passes."""

    def __init__(self, sample: Sample, most: int) -> None:
        self.most = most
        self.space, readings, self.width = sample.space, sample.space.readings, len(sample.states)
        self.scale, self.centre = spreads(sample.readings[:, sample.nodes.valid])
        self.kinds, self.columns = readings.kinds.tolist(), readings.columns.tolist()
        self.places = {pair: i for i, pair in enumerate(zip(self.kinds, self.columns, strict=True))}
        self.logs = {self.columns[i]: i for i, kind in enumerate(self.kinds) if kind == LOGARITHM}
        self.own: list[list[int]] = [[] for _ in readings.scale]
        for reading, column in enumerate(self.columns[: len(self.columns) - len(self.logs)]):
            self.own[column].append(reading)
        self.found: dict[int, Values] = {}
        self.patterns: Counter[Form] = Counter()  # of equations, moved along to column 0
        self.examples: dict[Form, int] = {}
        self.readers: dict[int, int] = {}  # for a column, an output that reads it
        self.first: dict[int, Values] = {}  # as the first pass left them
        self.models: dict[
            int, list[int]
        ] = {}  # for an output with a rare form, some with common ones

    @property
    def settings(self) -> dict[str, object]:
        return {}

    def discover(self, sample: Sample) -> tuple[list[Law], Sample]:
        """Search on smoothed states, again on the paths of what that found, and pool."""
        outputs = range(self.width)
        self.revise(sample, [output for output in outputs if output not in self.found], BLIND_TOLL)
        first = self.laws()
        laws, sample = shoot(grouped(first, self.kinds), sample)
        self._find_models(first)
        self.revise(sample, outputs, TOLL)
        if any(
            Form.of(v).closed() != Form.of(self.first[k]).closed() for k, v in self.found.items()
        ):
            laws, sample = shoot(grouped(self.laws(), self.kinds), sample)
        return [settled(law, sample) for law in laws], sample

    def revise(self, sample: Sample, outputs: Iterable[int], toll: float) -> None:
        """Search these outputs' equations, from their present ones where they have any."""
        arguments = (sample.readings - self.centre.view(-1, 1, 1)).div_(self.scale.view(-1, 1, 1))
        screen = Screen(arguments[: len(arguments) - len(self.logs)], sample.windows)
        self.allowed = EXPLAINED * sample.windows.count * self.space.noise**2
        confirmed: Counter[tuple] = Counter()  # searches that left a start of some shape as it was
        for output in outputs:
            own, target = tuple(self.own[output]), sample.targets[output]
            regression = Regression(
                arguments, self.logs, sample.windows, target, own, self.space.rate, toll, self.most
            )
            start = self._start(output, regression, screen)
            shape = tuple(sorted((h, len(atoms)) for h, atoms in start.form.closed().parameters))
            is_usual = confirmed[shape] >= CONFIRMED and self._explains(output, start)
            if is_usual and (output not in self.found or is_complete(regression, screen, start)):
                self._record(output, start)
                continue
            self._record(output, best := search(regression, screen, start))
            confirmed[shape] += 1 if best.form.closed() == start.form.closed() else -1

    def _explains(self, output: int, equation: Equation) -> bool:
        return bool(equation.residual.square().sum() < self.allowed[output])

    def laws(self) -> list[Law]:
        """One for each output that has been searched."""
        scale, laws = self.scale.tolist(), []
        for output, found in self.found.items():
            values = self._completed(found)
            ranks = {j: self._rank(j, output) for j in Form.of(values).arguments}
            values, order = canonical(values, ranks, scale)
            rows = self.space.readings.angles.new_tensor(order or [output])
            size, outputs = float(self.space.chart.scale[output]), rows.new_tensor([output])
            laws.append(
                Law.of(values, outputs, rows[:, None], self.centre[rows], self.scale[rows], size)
            )
        return laws

    def _rank(self, reading: int, output: int) -> tuple[int, ...]:
        column, half = self.columns[reading], self.width // 2
        place = column if column >= self.width else (column - output + half) % self.width
        return (column != output) + (column >= self.width), self.kinds[reading], place

    def _completed(self, values: Values) -> Values:
        """Where most columns enter a sum, leaving out the weakest would only add a bias."""
        plain = [j for j in range(min(self.width, ALL_LINEAR + 1)) if self.kinds[j] == PLAIN]
        for unit in [OUTER, *Form.of(values).units] if self.width <= ALL_LINEAR else ():
            keys = [Parameter(unit, (j,)) for j in plain]
            if sum(key in values for key in keys) > max(DENSE * self.width, 2 * RECAST):
                values = dict.fromkeys(keys, 0.0) | values
        return values

    def _start(self, output: int, regression: Regression, screen: Screen) -> Equation:
        known = [*self._borrowed(output), *[self.found[k] for k in [output] if k in self.found]]
        distinct = {Form.of(values): values for values in known}
        best = (
            cheapest(*(regression.fit(*pair) for pair in distinct.items()))
            if known
            else empty(regression)
        )
        if output in self.found:
            return cheapest(best, *self._recast(output, regression, best))
        if not self._explains(output, best):
            best = cheapest(
                best, polynomial(regression, [output, self.readers.get(output, output)], 3)
            )
        if not self._explains(output, best):
            partners = screen.partners(regression)
            best = cheapest(best, *(polynomial(regression, [output, j], 3) for j in partners))
        return best

    def _borrowed(self, output: int) -> Iterator[Values]:
        """Other outputs' equations, with all columns moved along: chains and stacks repeat so."""
        for pattern, count in self.patterns.most_common(BORROWED):
            if count > 2 or len(self.found) <= 4 * BORROWED:
                example = self.examples[pattern]
                yield self._shifted(self.found[example], output - example)

    def _find_models(self, laws: list[Law]) -> None:
        keys = {int(law.outputs): key_of(law, self.kinds) for law in laws}
        common = [key for key, count in Counter(keys.values()).most_common(BORROWED) if count > 1]
        examples = {key: output for output, key in keys.items()}
        for output, key in keys.items():
            commoner = common[: common.index(key)] if key in common else common
            self.models[output] = [examples[other] for other in commoner]
        self.first = dict(self.found)

    def _recast(self, output: int, regression: Regression, own: Equation) -> Iterator[Equation]:
        """Commoner forms on this output's own arguments, which a search of its own may miss."""
        for model in self.models.get(output, ()):
            values = self.first[model]
            theirs = self._others(Form.of(values).arguments, model)
            ours = self._others(leading(regression, own), output)[: len(theirs) + (len(theirs) < 3)]
            orders = permutations(ours, len(theirs)) if len(theirs) <= RECAST else ()
            moves = (dict(zip(theirs, order, strict=True)) | {model: output} for order in orders)
            trials = [self._moved(values, move) for move in moves]
            if tried := [regression.fit(Form.of(trial), trial, steps=3) for trial in trials]:
                yield regression.fit(cheapest(*tried).form, cheapest(*tried).named)

    def _others(self, readings: Iterable[int], output: int) -> list[int]:
        columns = dict.fromkeys(self.columns[reading] for reading in readings)
        return [column for column in columns if column != output and column < self.width]

    def _shifted(self, values: Values, shift: int) -> Values:
        columns = self._others(Form.of(values).arguments, -1)
        return self._moved(values, {column: (column + shift) % self.width for column in columns})

    def _moved(self, values: Values, columns: Mapping[int, int]) -> Values:
        """The equation in other columns, each read as its own were where it can be."""
        news = {j: columns.get(self.columns[j], self.columns[j]) for j in Form.of(values).arguments}
        return renamed(values, {j: self.places.get((self.kinds[j], c), c) for j, c in news.items()})

    def _record(self, output: int, equation: Equation) -> None:
        self.found[output] = equation.named
        pattern = Form.of(self._shifted(equation.named, -output)).closed()
        self.patterns[pattern] += 1
        self.examples[pattern] = output
        self.readers |= dict.fromkeys(self._others(equation.form.arguments, output), output)


def spreads(readings: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's deviation and mean. A constant row is scaled so that it stays constant."""
    deviation, mean = torch.std_mean(readings.flatten(1), 1, correction=0)
    return torch.where(deviation > 1e-12 * mean.abs(), deviation, mean.abs().clamp(min=1)), mean
