"""How fixed points move, appear and change their stability along one input."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchvf.analysis.continuation import Sweep
from torchvf.analysis.cycles import default_start, endings, lap_states
from torchvf.analysis.equilibria import zeros
from torchvf.analysis.errors import brief, standard_error, with_error
from torchvf.analysis.stability import NEUTRAL, describe, tethered
from torchvf.analysis.support import SURE, Support, column_index, inputs_on_data
from torchvf.data.layout import listed
from torchvf.fields.base import Field
from torchvf.fields.queries import as_floats

if TYPE_CHECKING:
    import pandas

SEARCHES = 13  # values of the input at which branches are sought, and twice as many for cycles


@dataclass(frozen=True, repr=False)
class Branch:
    """``n`` fixed points in order along a curve, at the input's ``values`` ``(n,)``.

    The other attributes stack those of `FixedPoint`. Where a complex pair makes some points have
    an eigenvalue more, the others are padded with NaN.
    """

    values: Tensor
    points: Tensor
    points_std: Tensor
    eigenvalues: Tensor
    eigenvalues_std: Tensor
    kinds: tuple[str, ...]
    in_envelope: Tensor

    @property
    def stable(self) -> Tensor:
        """``(n,)``: whether no eigenvalue has a positive real part."""
        return self.eigenvalues.real[:, 0] <= 0

    def __repr__(self) -> str:
        kinds = ", ".join(dict.fromkeys(self.kinds))
        return f"<branch from {self.values[0]:.4g} to {self.values[-1]:.4g}: {kinds}>"


@dataclass(frozen=True, repr=False)
class BifurcationPoint:
    """A "fold", "Hopf point" or "branch point": the input's ``value`` and the state ``point``.

    ``frequency`` is that of the oscillation that a Hopf point starts, in radians per unit time.
    """

    kind: str
    value: float
    value_std: float
    point: Tensor
    frequency: float
    in_envelope: bool

    def __repr__(self) -> str:
        return f"<{self.kind} at {with_error(self.value, self.value_std)}, {brief(self.point)}>"


class Bifurcation(list[Branch]):
    """A list of branches along the input ``name``, with the ``bifurcations`` on them.

    ``u`` holds the other inputs. If there are no branches, ``reason`` says why.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self.layout = sweep, sweep.support.field.layout
        self.name, self.span = self.layout.input_names[sweep.index], sweep.span
        self.u = dict(zip(self.layout.input_names, sweep.u.tolist(), strict=True))
        del self.u[self.name]
        curves, self.reason = _curves(sweep)
        super().__init__(_branch(sweep, nodes) for nodes in curves)
        self.bifurcations = _bifurcations(sweep, curves, self)

    @property
    def branches(self) -> list[Branch]:
        return list(self)

    @property
    def folds(self) -> list[BifurcationPoint]:
        return [point for point in self.bifurcations if point.kind == "fold"]

    @property
    def hopf_points(self) -> list[BifurcationPoint]:
        return [point for point in self.bifurcations if point.kind == "Hopf point"]

    @cached_property
    @torch.no_grad()
    def cycles(self) -> dict[float, Tensor]:
        """By the input's value, one lap ``(200, D)`` of the cycle that a start settles on.

        They are computed when first read.
        """
        sweep = self._sweep
        if sweep.support.rank == 1 and not self.layout.periods:
            return {}
        levels = _levels(sweep, 2 * SEARCHES - 1)
        support, values = sweep.at(levels), sweep.values(levels).tolist()
        found = endings(support, default_start(support).double().expand(len(levels), -1))
        return {
            values[row]: lap_states(support.rows(row), ending).to(support.states)
            for row, ending in enumerate(found)
            if ending.period
        }

    @property
    def table(self) -> "pandas.DataFrame":
        """A row for each point: its branch, the input, the state, its kind and its largest rate."""
        import pandas

        names = ["branch", self.name, *self.layout.names, "kind", "growth_rate", "in_envelope"]
        rows = (
            [i, float(value), *point.tolist(), kind, float(rates[0].real), bool(inside)]
            for i, b in enumerate(self)
            for value, point, kind, rates, inside in zip(
                b.values, b.points, b.kinds, b.eigenvalues, b.in_envelope, strict=True
            )
        )
        return pandas.DataFrame(rows, columns=names)

    def __repr__(self) -> str:
        lines = [*self, *self.bifurcations] or [self.reason]
        return "\n  ".join([f"Along {self.name}:", *map(str, lines)])


@torch.no_grad()
def bifurcation(
    field: Field, name: str | int = 0, *, u: Any = None, dimension: int | None = None
) -> Bifurcation:
    """The branches of fixed points over the range that the data give the input ``name``.

    ``u`` holds constants for the other inputs, in order; by default they are at their medians.
    ``dimension`` is as in `fixed_points`. Without branches, a warning gives the reason.

    >>> import torchvf
    >>> mu = torch.linspace(-0.5, 0.5, 20).double()[:, None]
    >>> y, t, _ = torchvf.systems.hopf().sample(20, 40, noise=0.01, u=mu)
    >>> field = torchvf.SmoothField().fit(torchvf.Trajectories(y, t, mu, input_names=["mu"]))
    >>> (hopf,) = bifurcation(field, "mu").hopf_points
    >>> abs(hopf.value) < 0.01, round(hopf.frequency, 1)
    (True, 1.0)
    """
    inputs = inputs_on_data(field)
    if inputs is None:
        raise ValueError(
            "a bifurcation diagram needs a field with inputs; give the parameter as u= in the fit"
        )
    names = field.layout.input_names
    index, held = column_index(name, names, "input"), inputs.median(0).values
    span = float(inputs[:, index].min()), float(inputs[:, index].max())
    if span[0] == span[1]:
        raise ValueError(f"the input {names[index]!r} is {span[0]:g} throughout the data")
    if u is not None:
        others, u = [i for i in range(len(names)) if i != index], as_floats(u, "u").flatten()
        if len(u) != len(others):
            raise ValueError(
                f"expected u= to hold the inputs other than {names[index]!r}, which are "
                f"[{listed(names[i] for i in others)}]; got {len(u)} values"
            )
        held[others] = u.to(held)
    support = Support(field, held, dimension)
    found = Bifurcation(Sweep(support, held, index, span))
    if not found:
        warnings.warn(f"no branch: {found.reason}", stacklevel=3)
    return found


def _levels(sweep: Sweep, count: int) -> Tensor:
    """Evenly spread values of the input, as the last coordinates ``(count, 1)`` of nodes."""
    return torch.linspace(0, sweep.length, count, dtype=torch.float64).to(sweep.u)[:, None]


def _curves(sweep: Sweep) -> tuple[list[Tensor], str]:
    """The nodes of each branch, or why there is none in the middle of the range."""
    curves: list[Tensor] = []
    levels = _levels(sweep, SEARCHES)
    searches = [zeros(sweep.at(level)) for level in levels]
    for level, (places, _) in zip(levels, searches, strict=True):
        for node in torch.cat([places, level.expand(len(places), 1)], 1):
            if not any(_lies_on(sweep, node[None], old) for old in curves):
                new = sweep.branch(node)  # it may run on over a piece that ended early
                curves = [*(old for old in curves if not _lies_on(sweep, old, new)), new]
    return curves, "" if curves else searches[SEARCHES // 2][1]


def _lies_on(sweep: Sweep, nodes: Tensor, curve: Tensor) -> bool:
    return all(sweep.distances(curve, node).min() < sweep.stride for node in nodes)


def _branch(sweep: Sweep, nodes: Tensor) -> Branch:
    found = describe(sweep.at(nodes), nodes[:, :-1])
    points, points_std, eigenvalues, eigenvalues_std = (
        torch.nn.utils.rnn.pad_sequence([getattr(item, name) for item in found], True, torch.nan)
        for name in ("point", "point_std", "eigenvalues", "eigenvalues_std")
    )
    kinds = tuple(item.kind for item in found)
    inside = torch.tensor([item.in_envelope for item in found], device=nodes.device)
    values = sweep.values(nodes).to(points)
    return Branch(values, points, points_std, eigenvalues, eigenvalues_std, kinds, inside)


def _bifurcations(
    sweep: Sweep, curves: list[Tensor], branches: list[Branch]
) -> list[BifurcationPoint]:
    """In order of the input. Two branches that cross have their point in common."""
    found: list[tuple[Tensor, BifurcationPoint]] = []
    for nodes, branch in zip(curves, branches, strict=True):
        for k, first, last in _sign_changes(branch, sweep.support.rate):
            node, point = _locate(sweep, nodes, branch, k, first, last)
            others = (other for other, known in found if known.kind == point.kind)
            if all(sweep.distances(other, node) > sweep.stride / 2 for other in others):
                found.append((node, point))
    return sorted((point for _, point in found), key=lambda point: point.value)


def _sign_changes(branch: Branch, rate: float) -> Iterator[tuple[int, int, int]]:
    """Which eigenvalue's real part surely changes its sign, and between which two points."""
    real, std = branch.eigenvalues.real, branch.eigenvalues_std.real.nan_to_num()
    is_sure = real.abs() > (SURE * std).clamp(min=NEUTRAL[0] * rate)
    for k in range(real.shape[1]):
        for first, last in pairwise(is_sure[:, k].nonzero()[:, 0].tolist()):
            if real[first, k] * real[last, k] < 0:
                yield k, first, last


def _locate(
    sweep: Sweep, nodes: Tensor, branch: Branch, k: int, first: int, last: int
) -> tuple[Tensor, BifurcationPoint]:
    """The node between two points at which eigenvalue ``k`` crosses, and what happens there."""
    real, values = branch.eigenvalues.real[:, k], branch.values.double()
    crossings = (real[first:last] * real[first + 1 : last + 1] <= 0).nonzero()[:, 0]
    i = first + int(crossings[len(crossings) // 2])
    share = float(real[i] / (real[i] - real[i + 1]))
    node, frequency, error = (
        along[i].lerp(along[i + 1], share)
        for along in (nodes, branch.eigenvalues.imag[:, k].abs(), branch.eigenvalues_std.real[:, k])
    )
    steps = values[max(first - 1, 0) : last + 2].diff()
    if not frequency and steps.max() > 0 > steps.min():
        node = (sweep.corrected(node, nodes[i + 1] - nodes[i]) or [node])[0]
        kind, std = "fold", _fold_error(sweep, node)
    else:
        kind = "Hopf point" if frequency else "branch point"
        slope = (real[last] - real[first]) / (values[last] - values[first])
        std = float(error / slope.abs())
    state, inside = sweep.support.state(node[:-1]), bool(sweep.at(node).covers(node[:-1]))
    value = float(sweep.values(node))
    return node, BifurcationPoint(kind, value, std, state, float(frequency), inside)


def _fold_error(sweep: Sweep, node: Tensor) -> float:
    """At a fold, only the input can cancel a draw's velocity along the left null vector."""
    support, z = sweep.at(node), node[:-1]
    system = tethered(support, sweep.slopes(node)[None], support.surface(z[None])[1])[0]
    null = torch.linalg.svd(system[:, :-1]).Vh[-1]
    # With the state held along the branch, the rest of a Newton step is determined.
    held = torch.cat([system, support.rate * torch.nn.functional.pad(null, (0, 1))[None]])
    gain = (
        torch.linalg.pinv(held)[-1, : support.rank] * (sweep.span[1] - sweep.span[0]) / sweep.length
    )
    shifts = [gain @ (draw.velocity(z) - support.velocity(z)) for draw in support.draws()]
    return float(standard_error(shifts, z.new_zeros(())))
