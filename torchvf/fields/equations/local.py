"""The laws of a network or grid, each written once, in the user's names, units and origin."""

from collections.abc import Iterator
from math import prod

import numpy as np

from torchvf.data.layout import Layout
from torchvf.model.chart import Chart
from torchvf.model.forms import OUTER, Form, Parameter, Product, moved
from torchvf.model.formula import quoted
from torchvf.model.local import Local
from torchvf.model.readings import COSINE, LOGARITHM, SINE, user_columns
from torchvf.model.written import Equation, Summand, turned

CHANNELS, AXES = "uvw", "ijk"
NAMED = 3  # outputs of a law that its heading lists


def written_laws(term: Local, chart: Chart, layout: Layout) -> list[Equation]:
    """One equation for each law whose members share a value, and else one for each member."""
    if chart.is_warped:  # the laws are then in other coordinates than the user's
        return []
    writer, laws = Writer(term, chart, layout), term.laws.numpy(force=True)
    groups = (np.flatnonzero(laws == law) for law in np.unique(laws))
    equations = [equation for members in groups for equation in writer.equations(members)]
    return sorted(equations, key=lambda equation: (-len(equation.outputs), min(equation.outputs)))


class Writer:
    def __init__(self, term: Local, chart: Chart, layout: Layout) -> None:
        self.tables = {name: value.numpy(force=True) for name, value in term.named_buffers()}
        self.layout, readings, self.width = layout, term.slots.readings, len(term.laws)
        self.columns = user_columns(chart).tolist()
        self.names = [*(layout.names[j] for j in self.columns), *layout.input_names]
        scale = chart.scale * chart.frame.abs().amax(1) if chart.frame.numel() else chart.scale
        self.scale, self.behind = scale.tolist(), readings.columns.numpy(force=True)
        self.kinds = readings.kinds.tolist()
        self.floors = dict(
            zip(readings.positives.tolist(), readings.floors.flatten().tolist(), strict=True)
        )
        order = self.tables["slots.outputs"].argsort(kind="stable")
        self.slots = np.split(order, np.bincount(self.tables["slots.outputs"]).cumsum()[:-1])

    def equations(self, members: np.ndarray) -> Iterator[Equation]:
        form, values, errors = self._expanded(members)
        is_shared = np.ptp(values, axis=0) <= 1e-3 * errors.min(0)
        if len(members) > 1 and is_shared.any():
            yield self._equation(members, form, values, errors[0], is_shared)
            return
        for i in range(len(members)):
            some = slice(i, i + 1)
            yield self._equation(members[some], form, values[some], errors[i], is_shared | True)

    def _expanded(self, members: np.ndarray) -> tuple[Form, np.ndarray, np.ndarray]:
        """The form in plain readings, with each member's values and their errors ``(M, P)``."""
        tables, first = self.tables, members[0]
        gains, centres = (tables[f"slots.{n}"][self.slots[first], 0] for n in ("gains", "centres"))
        size = float(tables["sizes"][first, 0]) * self.scale[self.columns[first]]
        parts = [
            moved({key: 1.0}, gains, -centres * gains, size) for key in self._parameters(first)
        ]
        form = Form.of(key for part in parts for key, value in part.items() if value)
        change = np.array([[part.get(key, 0.0) for part in parts] for key in form.parameters])
        roots = tables["posterior.roots"][tables["posterior.kinds"][members], : len(parts)]
        values = tables["coefficients"][members, : len(parts)] @ change.T
        return form, values, np.linalg.norm(change @ roots, axis=2)

    def _parameters(self, output: int) -> list[Parameter]:
        """What the values of this output stand for, in their order."""
        tables, size = self.tables, self.tables["coefficients"].shape[1]
        atoms = {1 + int(slot): i for i, slot in enumerate(self.slots[output])}
        units, read, places = tables["weights"][:, tables["weights"][2] // size == output]
        numbers = {int(unit): h for h, unit in enumerate(np.unique(units))}
        atoms |= {1 + len(tables["slots.outputs"]) + unit: ~h for unit, h in numbers.items()}
        own = tables["products"] // size == output
        rows = [
            (p, OUTER, f)
            for p, f in zip(tables["products"][own], tables["factors"].T[own], strict=True)
        ]
        rows += [(p, numbers[u], [a]) for p, u, a in zip(places, units, read, strict=True)]
        return [
            Parameter(unit, tuple(sorted(atoms[atom] for atom in factors if atom)))
            for _, unit, factors in sorted(rows, key=lambda row: row[0])
        ]

    def _equation(
        self,
        members: np.ndarray,
        form: Form,
        values: np.ndarray,
        errors: np.ndarray,
        is_shared: np.ndarray,
    ) -> Equation:
        sources = self.tables["slots.sources"][np.stack([self.slots[k] for k in members])]
        heading, labels = self._labels(members, self.behind[sources])
        kinds = (self.kinds[j] == LOGARITHM for j in sources[0])
        labels = [
            f"|{label}|" if is_log else label for label, is_log in zip(labels, kinds, strict=True)
        ]
        texts = [self._reading(j, label) for j, label in zip(sources[0], labels, strict=True)]
        letters = ["a" if key.unit == OUTER else "w" for key in form.parameters]
        taken = {*self.layout.names, *self.layout.input_names}
        symbols = [
            _free(f"{c}{members[0] + 1}_{p + 1}" if is_shared[p] else f"{c}{p + 1}[i]", taken)
            for p, c in enumerate(letters)
        ]

        def product(atoms: Product) -> str:
            def unit(h: int) -> str:
                inner = ((p, key) for p, key in enumerate(form.parameters) if key.unit == h)
                return f"tanh({' + '.join(times(quoted(symbols[p]), key) for p, key in inner)})"

            powers = (
                (texts[a] if a >= 0 else unit(~a), atoms.count(a)) for a in dict.fromkeys(atoms)
            )
            return "*".join(text + f"^{n}" * (n > 1) for text, n in powers) or "1"

        def times(symbol: str, key: Parameter) -> str:
            return f"{symbol}*{product(key.product)}" if key.product else symbol

        summands, constants = [], {}
        for p, key in enumerate(form.parameters):
            measured = float(values[0, p]), float(errors[p])
            if key.unit == OUTER:
                shown = Summand(product(key.product), *measured)
                summands.append(shown if is_shared[p] else Summand(times(quoted(symbols[p]), key)))
            elif is_shared[p]:
                constants[symbols[p]] = measured
        outputs = {
            self.columns[k]: {
                label: self._formula(j) for label, j in zip(labels, read, strict=True)
            }
            | {symbols[p]: repr(float(own[p])) for p in np.flatnonzero(~is_shared)}
            for k, read, own in zip(members, sources, values, strict=True)
        }
        return Equation(heading, summands, outputs, constants)

    def _reading(self, reading: int, label: str) -> str:
        column, kind = self.behind[reading], self.kinds[reading]
        if kind in (SINE, COSINE):
            angle = turned(label, 1 / self.scale[self.columns[column]])
            return f"{'sin' if kind == SINE else 'cos'}({angle})"
        if kind == LOGARITHM:
            return f"log({quoted(label)})"
        return quoted(label)

    def _formula(self, reading: int) -> str:
        """What a reading's label stands for. A logarithm takes a size that is never zero."""
        name, floor = (
            quoted(self.names[self.behind[reading]]),
            self.floors.get(self.behind[reading]),
        )
        return f"sqrt({name}^2 + {floor}^2)" if self.kinds[reading] == LOGARITHM else name

    def _labels(self, members: np.ndarray, columns: np.ndarray) -> tuple[str, list[str]]:
        """A law's heading, and names for what its members ``(M,)`` read in each slot ``(M, A)``."""
        if len(members) == 1:
            return self.names[members[0]], [self.names[j] for j in columns[0]]
        grid = self.layout.grid or (1, self.width)
        shape, sites, labels = np.array(grid[1:]), prod(grid[1:]), []
        here = np.stack(np.unravel_index(members % sites, grid[1:]), 1)
        for slot, read in enumerate(columns.T):
            there = np.stack(np.unravel_index(read % sites, grid[1:]), 1)
            offsets, counts = np.unique(
                (there - here + shape // 2) % shape - shape // 2, axis=0, return_counts=True
            )
            if read.min() >= self.width and np.ptp(read) == 0:
                labels.append(self.names[read[0]])
            elif self.layout.grid or len(offsets) == 1:
                labels.append(self._site(read[0] // sites, offsets[counts.argmax()]))
            else:
                labels.append(f"x[j{slot}]")
            twin = next(i for i in range(slot + 1) if (columns[:, i] == read).all())
            labels[slot] = labels[twin] if twin < slot else _free(labels[slot], set(labels[:slot]))
        heading = self._site(members[0] // sites, 0 * shape)
        if len(members) <= sites // 2:
            some = ", ".join(self.names[k] for k in np.sort(members)[:NAMED])
            heading += f" for {some}{f' and {len(members) - NAMED} more' * (len(members) > NAMED)}"
        return heading, labels

    def _site(self, channel: int, offset: np.ndarray) -> str:
        grid, places = self.layout.grid, zip(AXES, offset, strict=False)
        count = grid[0] if grid else 1
        name = "x" if not grid else CHANNELS[channel % 3] if count <= 3 else f"u{channel + 1}"
        name = name if channel < count else f"input{channel - count + 1}"
        return f"{name}[{','.join(axis + (f'{step:+}' if step else '') for axis, step in places)}]"


def _free(name: str, taken: set[str]) -> str:
    return _free(name + "'", taken) if name in taken else name
