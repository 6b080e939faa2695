"""The search for a network's or a grid's structure, which held-out data accept or reject."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

import torch

from torchvf.estimators.smooth.discovery import CORNER
from torchvf.estimators.smooth.sparse import MAX_ARGUMENTS
from torchvf.estimators.wide.assembly import local_term
from torchvf.estimators.wide.dense import MAX_WIDTH, Dense
from torchvf.estimators.wide.fits import DenseLinks, Laws, Structure, chunks
from torchvf.estimators.wide.grid import Grid
from torchvf.estimators.wide.laws import Law
from torchvf.estimators.wide.network import BLIND_TOLL, Network
from torchvf.estimators.wide.regression import MAX_TERMS
from torchvf.estimators.wide.rival import CLEAR, TIE, Rival
from torchvf.estimators.wide.sample import Sample, Space
from torchvf.estimators.wide.shooting import shoot
from torchvf.inference import shards
from torchvf.inference.integral import IntegralForm, resmoothed, summed
from torchvf.inference.preparation import Denoiser, Prepared
from torchvf.numerics.coordinates import squared_distances

Seeking = Literal["never", "where filled", "always"]  # a declared grid counts as filled

MIN_NODES = 40
MAX_NOISE = 0.5  # of a column's deviation, in a node: beyond it, terms mostly average out noise
FILLED = 0.25  # of the spread, from a held-out state to the nearest of all others
NODES_PER_AXIS = 8  # with fewer for each column, principal axes would drop part of the motion
SEARCH_NODES, LEAST_NODES = 3000, 100
CELLS, GRID_CELLS = 2**22, 2**19  # that are searched on: all sites of a grid tell of one law
ENOUGH_CELLS = 2**24  # laws that are wholly shared gain nothing from more
SCOUTS = 3, 12  # outputs after which a search goes on only if half of them have promising laws
THIN_TERMS, THIN_COLUMNS = 10, 3  # on a thin surface, an equation with more merely approximates
ROUGH = 3.0  # times the noise's variance, that a true law may leave of states not yet shot
MISSED = 0.02  # of what kernels explain, that such a law may leave
FIRST_LOOK = 1.2  # times a rival's residual, that a field may leave before it is tuned or shot
HELD_SLACK = 1.0  # held-out states then depend on too little of the future to flatter a rollout


def find_structure(
    prepared: Prepared,
    unprojected: Callable[[], Prepared] | None,
    seeking: Seeking,
    seed: int,
    whole: bool = True,
) -> Structure | None:
    """Laws in a few of many arguments, or dense links, if held-out data prefer those to kernels.

    Ranks that fit a sample of their shards, which is not ``whole``, take the first one's answer.
    """
    if not whole:
        found = shards.is_first() and find_structure(prepared, unprojected, seeking, seed)
        return shards.of_first_rank(found, prepared.noise.device)
    chart, grid = prepared.chart, prepared.grid
    is_wide = grid or prepared.held[:0].arguments(chart).shape[2] > MAX_ARGUMENTS
    if not (
        seeking != "never" and is_wide and prepared.train.count >= MIN_NODES and len(prepared.held)
    ):
        return None
    is_filled = _is_filled(prepared)
    if not (grid or is_filled or seeking == "always"):
        return None
    if chart.frame.numel():
        return _search(unprojected(), is_filled, False, seed) if unprojected else None
    return _search(_by_column(prepared), is_filled, seeking == "always", seed)


def _search(prepared: Prepared, is_filled: bool, may_be_dense: bool, seed: int) -> Structure | None:
    grid, width, space = prepared.grid, len(prepared.noise), Space.of(prepared)
    count = min(max((GRID_CELLS if grid else CELLS) // width, LEAST_NODES), SEARCH_NODES)
    train, held = (
        Sample.of(part.thinned(count), space) for part in (prepared.train, prepared.held)
    )
    deviations = (train.nodes.y * train.nodes.weight.sqrt()[..., None])[train.nodes.valid].std(0)
    if not (grid or (prepared.noise / deviations).nanmedian() < MAX_NOISE):
        return None
    order = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
    rival = Rival(prepared, train.nodes, held.nodes, order, seed)
    dense = cache(
        lambda: _dense(prepared, is_filled, held, rival) if may_be_dense and not grid else None
    )
    finder = Grid(train, grid) if grid else _scouted(train, held, rival, is_filled, dense)
    if finder is None:
        return dense()
    laws, train = finder.discover(train)
    variances = shoot(laws, held, free=False)[1].variances(laws)
    is_beaten = (
        _are_long(laws) and (other := dense()) and (variances / other.variances).log().mean() > 0
    )
    if is_beaten or not rival.loses_to(variances, train.nodes, local_term(laws, space).forward):
        return dense()
    settings = {"laws": len(laws), **finder.settings}
    return Laws(_along(laws, prepared, space), is_filled, laws, train, rival, settings)


def _is_filled(prepared: Prepared) -> bool:
    parts = prepared.train.thinned(SEARCH_NODES), prepared.held.thinned(4 * LEAST_NODES)
    known, fresh = (prepared.chart.lift(part.x[part.valid]) for part in parts)
    return bool(squared_distances(fresh, known).amin(1).mean() > FILLED**2 * known.var(0).sum())


def _dense(prepared: Prepared, is_filled: bool, held: Sample, rival: Rival) -> DenseLinks | None:
    """Dense links, where they beat kernels."""
    chart, train = prepared.chart, prepared.train.thinned(SEARCH_NODES)
    if not MAX_ARGUMENTS < len(chart.sources) == len(prepared.noise) <= MAX_WIDTH:
        return None
    for search in (False, True):
        curve, sums = Dense.tuned(train, chart, search), summed(lambda: [train])
        trial = curve.fit(sums, curve.fit(sums)) if search else curve.fit(sums)
        form = IntegralForm(resmoothed(held.nodes, chart, trial), chart, [trial], CORNER)
        variances = form.targets.square().sum(0) / form.count + 1e-300
        if not rival.gap(variances) < (FIRST_LOOK if is_filled else TIE):
            return None
    if not rival.loses_to(variances, train, trial):
        return None
    return DenseLinks(prepared, is_filled, curve, trial, variances)


def _scouted(
    train: Sample,
    held: Sample,
    rival: Rival,
    is_filled: bool,
    dense: Callable[[], DenseLinks | None],
) -> Network | None:
    """The search, begun on a few outputs; ``None`` where their laws do not beat a rival."""
    network, noise = Network(train, MAX_TERMS if is_filled else THIN_TERMS), train.space.noise
    # Any law ties with kernels in an output that is mostly noise, so the clearest go first.
    signals = held.variances([])[rival.outputs] - rival.variances
    order = (signals / rival.variances).argsort(descending=True)
    for count in SCOUTS:
        outputs, kernels, signal = (
            a[order[:count]] for a in (rival.outputs, rival.variances, signals)
        )
        network.revise(train, outputs[len(network.found) :].tolist(), BLIND_TOLL)
        laws = network.laws()
        variances = held.variances(laws)[outputs]
        is_close = (variances < FIRST_LOOK * kernels) & (variances - kernels < MISSED * signal)
        is_close &= variances < ROUGH * noise[outputs] ** 2
        is_close &= is_close.new_tensor([is_filled or len(w.sources) <= THIN_COLUMNS for w in laws])
        wins = is_close | (variances < CLEAR * kernels)
        if _are_long(laws) and (other := dense()):
            wins &= variances < FIRST_LOOK * other.variances[outputs]
        if 2 * wins.sum() < len(outputs) - is_filled:
            return None
    return network


def _are_long(laws: list[Law]) -> bool:
    """Whether they read so many columns that dense links may be the truth."""
    return max(len(law.sources) for law in laws) > MAX_ARGUMENTS


def _by_column(prepared: Prepared) -> Prepared:
    """With each column smoothed by itself, where the nodes are too few to find principal axes."""
    if not prepared.denoiser or prepared.nodes.count > NODES_PER_AXIS * len(prepared.noise):
        return prepared
    denoiser = Denoiser.by_column(prepared.nodes)
    nodes, held = denoiser(prepared.nodes), denoiser(prepared.held)
    train = nodes if prepared.train is prepared.nodes else denoiser(prepared.train)
    denoiser = replace(denoiser, law=prepared.denoiser.law)
    return replace(prepared, denoiser=denoiser, nodes=nodes, train=train, held=held)


def _along(laws: list[Law], prepared: Prepared, space: Space) -> Prepared:
    """With the held-out states smoothed along the laws, and no more data than the laws can use."""
    held, rest = prepared.held.thinned(SEARCH_NODES), prepared.rest
    shot = (shoot(laws, Sample.of(part, space), False, HELD_SLACK, 2)[1] for part in chunks(held))
    held = held.with_states(torch.cat([sample.nodes.x for sample in shot]), held.v)
    if len(rest) and all(law.shared.all() for law in laws):
        rest = rest.split(ENOUGH_CELLS / len(space.noise))[0]
    return replace(prepared, held=held, rest=rest)
