"""Finding the laws of a grid: one for each channel, on the narrowest stencil that will do."""

from copy import copy
from math import log

import torch
from torch import Tensor

from torchvf.estimators.smooth.discovery import TOLL
from torchvf.estimators.wide.laws import JITTER, Law, joined
from torchvf.estimators.wide.network import BLIND_TOLL, spreads
from torchvf.estimators.wide.pooling import NEGLIGIBLE, VANISHING, simplified
from torchvf.estimators.wide.regression import Regression
from torchvf.estimators.wide.sample import Sample
from torchvf.estimators.wide.screen import Screen
from torchvf.estimators.wide.search import empty, search
from torchvf.estimators.wide.shooting import information, shoot
from torchvf.estimators.wide.stencil import EDGES, Stencil
from torchvf.model.forms import OUTER, Form, Parameter, Product, Values, renamed

ROWS = 16_000  # from random sites, on which a law is searched
TOLL_SHARE = 0.2  # of a network's toll, as one of many neighbours does little
PASSES = 3  # of searching on the paths of the laws before
NEARLY = 2.0  # times the noise's variance: laws that leave less are widened, others begun anew
HOPELESS = 8.0  # the same: laws that leave more need a wider stencil, and not other terms
BETTER = 0.9  # share of the residual that laws on a wider stencil may leave, if begun anew
WALL_GAIN = 4.0  # for each parameter, in twice the log likelihood, that earns a wall its own values


class Grid:
    """The equations found so far, in the slots of a stencil.

    Noise in the states flatters wide stencils, which average it. So a stencil grows ring by ring,
    and shooting judges each ring.
    """

    def __init__(self, sample: Sample, grid: tuple[int, ...]) -> None:
        self.space, self.stencil = sample.space, Stencil(sample.space.readings, grid[1:])
        planes = [self.stencil.plane(slot) for slot in range(len(self.stencil.slots))]
        readings = sample.readings[:, sample.nodes.valid]
        sizes = {p.start: p for p in planes}
        known = {first: spreads(readings[p].view(1, -1)) for first, p in sizes.items()}
        self.scale, self.centre = map(
            torch.cat, zip(*(known[p.start] for p in planes), strict=True)
        )
        self.sizes = self.space.chart.scale.view(grid[0], -1).mean(1).tolist()
        self.edges, self.reach = [EDGES[0]] * len(grid[1:]), 0
        self.found: list[Values] = []

    @property
    def settings(self) -> dict[str, object]:
        return {"reach": self.reach, "edges": self.edges}

    def discover(self, smoothed: Sample) -> tuple[list[Law], Sample]:
        sample, misfit = smoothed, torch.inf
        for reach in range(1, max(self.stencil.reach, 1) + 1):
            trial = copy(self)
            trial.reach = reach
            paths = trial._widened(sample) if misfit < NEARLY else trial._begun(smoothed)
            if paths is None:
                break
            if trial._misfit(paths) < HOPELESS or reach > 1:
                paths = trial._revised(paths)
            left = trial._misfit(paths)
            if not left < misfit * (1 / BETTER if misfit < NEARLY else BETTER) and self.found:
                break
            vars(self).update(vars(trial))
            sample, misfit = paths, left
        laws, sample = shoot([joined([law]) for law in self._laws(sample)], sample)
        self._name_walls(laws)
        return self._pruned(laws, sample), sample

    def _misfit(self, sample: Sample) -> float:
        return float((sample.variances(self._whole(self.edges)) / self.space.noise**2).median())

    def _begun(self, sample: Sample) -> Sample:
        """Search from nothing, and shoot with all linear terms in the output's own channel."""
        self.found = []
        self._search(sample, BLIND_TOLL)
        is_stiff = self._misfit(sample) > NEARLY  # noise in the states then misleads the search
        self.found = [self._with_transport(c, is_stiff) for c in range(len(self.sizes))]
        return self._settled(*shoot(self._laws(sample), sample))

    def _widened(self, sample: Sample) -> Sample | None:
        """Shoot with the terms that read neighbours also in the next ring; ``None`` for no gain."""
        earlier = self.found
        self.found = [self._with_ring(c) for c in range(len(self.sizes))]
        laws, sample = shoot(self._laws(sample), sample)
        precisions, surplus = information(laws, sample), []
        for law, known, values in zip(laws, earlier, self.found, strict=False):
            is_new = law.shared.new_tensor([key not in known for key in sorted(values)])
            gram = precisions[law.outputs, : len(is_new), : len(is_new)].sum(0)
            gram.diagonal().mul_(1 + JITTER)
            covariance, new = (
                torch.linalg.inv_ex(gram).inverse[is_new][:, is_new],
                law.values[is_new, 0],
            )
            gain = float(new @ torch.linalg.solve_ex(covariance, new).result)
            surplus.append(
                gain - len(new) * (VANISHING + NEGLIGIBLE * sample.nodes.count * len(law))
            )
        return self._settled(laws, sample) if max(surplus) > 0 else None

    def _revised(self, sample: Sample) -> Sample:
        for _ in range(PASSES):
            before = self.edges, [Form.of(values) for values in self.found]
            known = self.found
            self._search(sample, TOLL)
            if (self.edges, [Form.of(values) for values in self.found]) == before:
                self.found = known
                break
            sample = self._settled(*shoot(self._laws(sample), sample))
            if (self.edges, [Form.of(values) for values in self.found]) == before:
                break
        return sample

    def _settled(self, laws: list[Law], sample: Sample) -> Sample:
        """Take on the values of shot laws, less the terms that shooting finds no use for."""
        inner = self._pruned(laws, sample)[: len(self.sizes)]
        slots = (dict(enumerate(Form.of(values).arguments)) for values in self.found)
        self.found = [renamed(law.named, names) for law, names in zip(inner, slots, strict=True)]
        return sample

    def _pruned(self, laws: list[Law], sample: Sample) -> list[Law]:
        precisions, pruned = information(laws, sample), []
        for law in laws:
            gram = precisions[law.outputs, : len(law.form), : len(law.form)]
            pruned.append(simplified(law, gram, 0 * gram[:, 0], sample.nodes.count, bold=True))
        return pruned

    def _with_transport(self, channel: int, alone: bool) -> Values:
        """With the usual terms of diffusion and advection, ``alone`` among powers of neighbours."""
        stencil, own = self.stencil, self.stencil.own(channel)
        rings = (stencil.ring(j, reach) for j in own for reach in range(self.reach + 1))
        near = [j for ring in rings for j in ring]
        added = [
            (),
            *zip(near),
            *zip(near, near, strict=True),
            *(tuple(sorted((i, j))) for i in own for j in near),
        ]
        kept = {
            key: value
            for key, value in self.found[channel].items()
            if sum(atom >= 0 and stencil.slots[atom].reach > 0 for atom in key.product) < 2
            or not alone
        }
        values = dict.fromkeys((Parameter(OUTER, term) for term in added), 0.0) | kept
        return {key: values[key] for key in Form.of(values).whole().parameters}

    def _with_ring(self, channel: int) -> Values:
        """With each term that reads a neighbour also for those in the outermost ring."""
        stencil, values = self.stencil, self.found[channel]
        added: list[Product] = [
            (j,) for own in stencil.own(channel) for j in stencil.ring(own, self.reach)
        ]
        for term in Form.of(values).terms:
            for near in {atom for atom in term if atom >= 0 and stencil.slots[atom].reach}:
                if stencil.slots[near].reach == self.reach - 1:
                    moves = stencil.ring(near, self.reach)
                    added += [tuple(sorted(far if a == near else a for a in term)) for far in moves]
        return dict.fromkeys((Parameter(OUTER, term) for term in added), 0.0) | values

    def _search(self, sample: Sample, toll: float) -> None:
        """Search each channel's equation where the stencil is whole; then choose the edges."""
        stencil, generator = self.stencil, torch.Generator().manual_seed(0)
        slots = [i for i, slot in enumerate(stencil.slots) if slot.reach <= self.reach]
        inner = stencil.overhangs(slots).eq(0).all(0).nonzero()[:, 0]
        pairs = torch.randperm(len(inner) * len(sample.nodes), generator=generator).to(inner)
        pairs = pairs[: ROWS // sample.nodes.t.shape[1]]
        sites, some = inner[pairs % len(inner)], pairs // len(inner)
        arguments = sample.readings[stencil.sources(slots, self.edges)[:, sites], some]
        arguments = (arguments - self.centre[slots, None, None]) / self.scale[slots, None, None]
        number = {slot: i for i, slot in enumerate(slots)}
        logs = {number[j]: number[log] for j, log in stencil.logs.items() if j in number}
        windows, targets = (
            sample.windows[some],
            sample.targets.unflatten(1, (len(sample.nodes), -1)),
        )
        screen, found = Screen(arguments[: len(slots) - len(logs)], windows), []
        for channel, size in enumerate(self.sizes):
            outputs = channel * stencil.sites + sites
            target = (
                targets[outputs, some] * self.space.chart.scale[outputs, None] / size
            ).flatten()
            own = tuple(number[j] for j in stencil.own(channel))
            regression = Regression(
                arguments, logs, windows, target, own, self.space.rate, TOLL_SHARE * toll
            )
            known = renamed(self.found[channel], number) if self.found else None
            start = regression.fit(Form.of(known), known) if known else empty(regression)
            found.append(renamed(search(regression, screen, start).named, dict(enumerate(slots))))
        self.found = found
        for axis in range(len(self.edges)):
            options = [[*self.edges[:axis], edge, *self.edges[axis + 1 :]] for edge in EDGES]
            self.edges = min(
                options, key=lambda e: float(sample.variances(self._whole(e)).log().sum())
            )

    def _whole(self, edges: list[str]) -> list[Law]:
        """For each channel, one law that all sites share."""
        laws, sites = [], torch.arange(self.stencil.sites).to(self.stencil.places)
        for channel, values in enumerate(self.found):
            slots = Form.of(values).arguments or [0]
            named = renamed(values, {slot: i for i, slot in enumerate(slots)})
            outputs, sources = channel * len(sites) + sites, self.stencil.sources(slots, edges)
            laws.append(
                Law.of(
                    named,
                    outputs,
                    sources,
                    self.centre[slots],
                    self.scale[slots],
                    self.sizes[channel],
                )
            )
        return laws

    def _laws(self, sample: Sample) -> list[Law]:
        """Each channel's law, and then copies for the sites along walls that need other values.

        That covers walls which are held at a value, which leak, or which do not move.
        """
        inner, walls = [], []
        for law, values in zip(self._whole(self.edges), self.found, strict=True):
            kinds, kind = self.stencil.overhangs(Form.of(values).arguments or [0]).unique(
                dim=1, return_inverse=True
            )
            is_own = _stand_out(*sample.evidence(law), kind, int(kinds.abs().sum(0).argmin()))
            inner.append(law[~is_own[kind]])
            walls += [law[kind == k] for k in is_own.nonzero()[:, 0]]
        return inner + walls

    def _name_walls(self, laws: list[Law]) -> None:
        """An axis with a law of its own along one end is walled, whatever stands in there."""
        for law in laws[len(self.sizes) :]:
            places = self.stencil.places[:, law.outputs % self.stencil.sites]
            if len(axes := (places.amin(1) == places.amax(1)).nonzero()) == 1:
                self.edges = [*self.edges[: int(axes)], EDGES[1], *self.edges[int(axes) + 1 :]]


def _stand_out(grams: Tensor, slopes: Tensor, kind: Tensor, inner: int) -> Tensor:
    """Which kinds of sites ask for other values than the ``inner`` kind, beyond its own scatter."""

    def by_kind(part: Tensor) -> Tensor:
        return part.new_zeros(int(kind.max()) + 1, *part.shape[1:]).index_add_(0, kind, part)

    def gains(grams: Tensor, slopes: Tensor) -> Tensor:
        return (torch.linalg.solve_ex(grams, slopes).result * slopes).sum(1)

    grams.diagonal(dim1=1, dim2=2).mul_(1 + JITTER**0.5)
    step = torch.linalg.solve_ex(by_kind(grams)[inner], by_kind(slopes)[inner]).result
    slopes = slopes - grams @ step
    usual = gains(grams, slopes)[kind == inner].median().clamp(min=slopes.shape[1])
    steps = torch.linalg.solve_ex(by_kind(grams), by_kind(slopes)).result[kind]
    own = (steps * (2 * slopes - (grams @ steps[..., None])[..., 0])).sum(1)
    # The median, so that one violent event at one site does not speak for a whole wall.
    found = torch.stack([own[kind == k].median() * (kind == k).sum() for k in kind.unique()])
    return found > WALL_GAIN * usual + 2 * log(len(found))
