"""The neighbours of a grid's sites, and what stands in for those beyond an edge."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.model.readings import LOGARITHM, Readings

REACHES = 6, 2, 2  # at most, in one to three dimensions, in steps along the axes
EDGES = "periodic", "walled", "mirrored"  # beyond a wall lie copies of its own site, or of the next


class Slot(NamedTuple):
    first: int  # the reading at the first site
    offset: tuple[int, ...]  # empty for an input that is the same at all sites

    @property
    def reach(self) -> int:
        return sum(map(abs, self.offset))


class Stencil:
    """All the slots that a law on this grid may read; logarithms come last."""

    def __init__(self, readings: Readings, shape: tuple[int, ...]) -> None:
        self.shape, self.sites, columns = shape, prod(shape), readings.columns
        self.places = torch.stack(torch.unravel_index(torch.arange(self.sites), shape)).to(columns)
        reaches = [min(REACHES[len(shape) - 1], max(size // 4, size > 1)) for size in shape]
        self.reach, self.columns = max(reaches), columns.tolist()
        steps = product(*(range(-reach, reach + 1) for reach in reaches))
        offsets = sorted(steps, key=lambda offset: Slot(0, offset).reach)
        has_sites = len(readings.scale) % self.sites == 0  # inputs too, if each site has its own
        self.slots: list[Slot] = []
        for first, column in enumerate(self.columns):
            if column >= readings.width and not has_sites:
                self.slots.append(Slot(first, ()))
            elif column % self.sites == 0 and self._is_channel(first):
                self.slots += [s for o in offsets if (s := Slot(first, o)).reach <= self.reach]
        self.numbers, kinds = (
            {slot: i for i, slot in enumerate(self.slots)},
            readings.kinds.tolist(),
        )
        self.logs = {
            self.numbers[Slot(self.columns[first], offset)]: i
            for i, (first, offset) in enumerate(self.slots)
            if kinds[first] == LOGARITHM
        }

    def _is_channel(self, first: int) -> bool:
        """Whether all sites have this reading, which periods on only some of them would break."""
        column = self.columns[first]
        return self.columns[first : first + self.sites] == list(range(column, column + self.sites))

    def plane(self, slot: int) -> slice:
        """The readings that a slot runs over."""
        first, offset = self.slots[slot]
        return slice(first, first + (self.sites if offset else 1))

    def own(self, channel: int) -> list[int]:
        """The slots that read a channel at the site itself."""
        plain = self.slots[: len(self.slots) - len(self.logs)]
        here = (i for i, slot in enumerate(plain) if slot.offset and not slot.reach)
        return [i for i in here if self.columns[plain[i].first] == channel * self.sites]

    def ring(self, slot: int, reach: int) -> list[int]:
        """The slots this far away that read what ``slot`` does."""
        first = self.slots[slot].first
        return [i for i, s in enumerate(self.slots) if s.first == first and s.reach == reach]

    def sources(self, slots: Iterable[int], edges: Sequence[str]) -> Tensor:
        """``(A, S)``: the reading in each of these slots, for each site."""
        rows = []
        for first, offset in (self.slots[slot] for slot in slots):
            site = torch.zeros_like(self.places[0])
            for axis, step in enumerate(offset):
                size = self.shape[axis]
                site = site * size + _folded(self.places[axis] + step, size, edges[axis])
            rows.append(first + site)
        return torch.stack(rows)

    def overhangs(self, slots: Iterable[int]) -> Tensor:
        """``(axes, S)``: by how many steps these slots pass the first end (−) or the last (+)."""
        offsets = [self.slots[slot].offset or (0,) * len(self.shape) for slot in slots]
        reaches, sizes = self.places.new_tensor(offsets).abs().amax(0), self.places.amax(1)
        reaches = reaches.minimum(sizes // 2)[:, None]
        below, above = self.places - reaches, self.places + reaches - sizes[:, None]
        return below.clamp(max=0) + above.clamp(min=0)


def _folded(place: Tensor, size: int, edge: str) -> Tensor:
    """The sites that stand in for places along one axis, some of them beyond its ends."""
    if edge == "periodic":
        return place % size
    repeat = int(edge == "walled")
    place = place.maximum(-place - repeat)
    return place.minimum(2 * (size - 1) + repeat - place)
