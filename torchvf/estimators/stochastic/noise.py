"""The two noises, and Newton steps on their likelihood.

The curvature is the average of the observed and the expected information (Gilmour, Thompson and
Cullis, 1995), which takes one pass of the filter for all parameters together.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.estimators.stochastic.filtering import Filtered
from torchvf.inference.integral import at
from torchvf.model.diffusion import Diffusion
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

MIN_NOISE = 1e-4  # of a column's spread: what exact sensors are taken to have
MAX_CANDIDATES = 150  # coefficients of the diffusion that one search compares


@dataclass(frozen=True)
class Noise:
    """The sensors' deviations, and the kicks ``g``: a symmetric matrix of polynomials."""

    dictionary: Dictionary
    bounds: Tensor  # (2, F + U) of the arguments
    sensors: Tensor  # (K,) of either sign
    terms: list[Product]  # the constant comes first
    roots: Tensor  # (T, E) for the upper triangle; zero where not in use

    @classmethod
    def constant(
        cls, dictionary: Dictionary, bounds: Tensor, variances: Tensor, diffusion: Tensor
    ) -> Self:
        values, axes = torch.linalg.eigh(diffusion)
        root = axes * values.clamp(min=0).sqrt() @ axes.T
        rows, columns = torch.triu_indices(*root.shape)
        return cls(
            dictionary, bounds, variances.clamp(min=0).sqrt(), [()], root[None, rows, columns]
        )

    @property
    def deviations(self) -> Tensor:
        return (self.sensors**2 + MIN_NOISE**2).sqrt()

    @cached_property
    def entry(self) -> Tensor:
        """``(K, K)``: each entry's place in the triangle."""
        width, device = len(self.sensors), self.sensors.device
        rows, columns = torch.triu_indices(width, width, device=device)
        entry = rows.new_zeros(width, width)
        entry[rows, columns] = entry[columns, rows] = torch.arange(len(rows), device=device)
        return entry

    @property
    def used(self) -> Tensor:
        return (self.roots != 0).index_fill_(0, self.entry.new_zeros(1), True)

    @cached_property
    def diffusion(self) -> Diffusion:
        roots = self.roots[:, self.entry]
        varying = roots[1:].flatten(1)
        entries, rows = varying.any(0).nonzero()[:, 0], varying.any(1)
        terms = [term for term, kept in zip(self.terms[1:], rows, strict=True) if kept]
        part = {"varying": self.dictionary.trend(terms, varying[rows][:, entries])} if terms else {}
        axes = torch.eye(len(self.sensors)).to(roots)
        return Diffusion(axes=axes, constant=roots[0], entries=entries, bounds=self.bounds, **part)

    def features(self, arguments: Tensor) -> Tensor:
        return self.dictionary.trend(self.terms).basis(arguments.clamp(*self.bounds))

    def widened(self, variables: list[int]) -> tuple[Self, Tensor]:
        """The same among quadratic terms, and the coefficients ``(T, E)`` that a search may use."""
        terms = self.dictionary.monomials(variables, 2)
        roots = self.roots.new_zeros(len(terms), self.roots.shape[1])
        roots[[terms.index(term) for term in self.terms]] = self.roots
        wide, free = replace(self, terms=terms, roots=roots), torch.ones_like(roots).bool()
        if free.numel() > MAX_CANDIDATES:  # each column's own kicks, by its own value or an input
            free, width = wide.used, len(self.sensors)
            for k, place in enumerate(self.entry.diagonal()):
                own = [all(atom == k + 1 or atom > width for atom in term) for term in terms]
                free[:, place] |= free.new_tensor(own)
        return wide, free


class Score(NamedTuple):
    """Half the gradient and half the curvature of ``−2 log p``, in the sensors and then ``g``."""

    slope: Tensor
    curvature: Tensor
    cells: float


def score(linear: Filtered, noise: Noise, free: Tensor) -> Score:
    """For the sensors and the ``free`` coefficients. It leaves its filter on ``linear``."""
    nodes, features = linear.nodes, at(noise.features, linear.middles)
    root = (features @ noise.roots)[..., noise.entry]
    weight, miss = (nodes.weight[..., None] * nodes.seen).expand_as(nodes.y), nodes.y - nodes.x
    with torch.enable_grad():
        leaves = root @ root, noise.deviations**2, linear.forcing, miss
        kicks, variances, forcing, miss = (leaf.detach().requires_grad_() for leaf in leaves)
        whiten = weight.sqrt() / variances.sqrt()
        linear.kalman = linear.kalman_under(kicks, whiten.diag_embed())
        squares = linear.kalman.innovations(whiten * miss, forcing[..., None]).square().sum()
        cost = squares + linear.kalman.volume.sum() + (variances.log() * (weight > 0)).sum()
        slopes = torch.autograd.grad(cost / 2, (kicks, variances, forcing, miss))
    on_kicks, on_variances, on_forcing, on_miss = slopes
    on_kicks = (on_kicks + on_kicks.mT) / 2

    # A change of each parameter acts as made-up data: its part of the covariance times the adjoint.
    term, place = free.nonzero().T
    units = (noise.entry == torch.arange(free.shape[1]).to(place)[:, None, None]).to(root)
    response, pushed = linear.flow.response, "eij,wlj->wlie"
    adjoint = -(response.mT @ on_forcing[..., None])
    moves = torch.einsum(pushed, units, (root @ adjoint)[..., 0])
    moves = (
        nodes.steps[..., None]
        * response
        @ (moves + root @ torch.einsum(pushed, units, adjoint[..., 0]))
    )
    seen = (2 * noise.sensors * on_miss / weight).nan_to_num(0, 0, 0).diag_embed()
    seen[:, 0] = 0
    shifts = seen[:, 1:] - linear.flow.transition @ seen[:, :-1]
    columns = torch.cat([shifts, moves[..., place] * features[..., None, term]], -1)
    columns = torch.constant_pad_nd(columns, (1, 0))
    design = linear.kalman.innovations(0 * miss, columns).flatten(0, 2)[:, 1:]

    on_root = 2 * torch.einsum("wlij,eij->wle", on_kicks @ root, units)
    on_roots = features.flatten(0, 1).T @ on_root.flatten(0, 1)
    slope = torch.cat([2 * noise.sensors * on_variances, on_roots[free]])
    values, axes = torch.linalg.eigh(on_kicks.sum((0, 1)).nan_to_num())
    edge = torch.einsum("aij,jk,bki->ab", units, axes * _bend(values) @ axes.T, units)
    products = features.flatten(0, 1).T @ features.flatten(0, 1) / features[..., 0].numel()
    bends = torch.block_diag(
        _bend(on_variances).diag(), edge[place][:, place] * products[term][:, term]
    )
    return Score(slope, design.T @ design / 2 + bends, float(linear.counts.sum()))


def _bend(slope: Tensor) -> Tensor:
    """The curvature from squaring a root, which is all there is where a noise is zero.

    It is made positive, so that a step at most triples a root, and never takes it through zero.
    """
    return 2 * slope.abs() + slope


def improved(noise: Noise, free: Tensor, score: Score, search: bool) -> tuple[Noise, float]:
    """One step and its gain in ``2 log p``. A ``search`` keeps the terms that earn their place."""
    width, now = len(noise.sensors), torch.cat([noise.sensors, noise.roots[free]])
    gram = score.curvature + 1e-9 * score.curvature.diagonal().max() * torch.eye(len(now)).to(now)
    cross = gram @ now - score.slope
    energy = cross @ torch.linalg.solve(gram, cross) + score.cells
    moments = Moments(gram, cross[:, None], energy.view(1, 1), now.new_tensor(score.cells))
    kept = list(range(len(now)))
    if search:
        terms = [()] * width + [noise.terms[row] for row in free.nonzero()[:, 0].tolist()]
        fixed = [i for i, term in enumerate(terms) if not term]
        penalties = 2 * noise.dictionary.penalties(terms, score.cells)
        penalties[fixed] = -1.0
        starts = [sorted({*fixed, *now.nonzero()[:, 0].tolist()})]
        kept = best_subset(moments, 0, penalties, starts, len(now))[0]
    new = torch.zeros_like(now)
    new[kept] = moments.of_columns(kept).ridge()[:, 0]
    roots = torch.zeros_like(noise.roots).masked_scatter(free, new[width:])
    gain = float((new - now) @ gram @ (new - now))
    return replace(noise, sensors=new[:width], roots=roots), gain
