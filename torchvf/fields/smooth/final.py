"""Fitting the chosen candidate to all the data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import add

from torchvf.fields.nodes import Nodes
from torchvf.fields.preparation import Prepared
from torchvf.fields.smooth.candidate import Candidate
from torchvf.fields.smooth.choice import on_paths
from torchvf.fields.smooth.integral import IntegralForm, resmoothed
from torchvf.fields.smooth.shooting import Linearised


def refit(trial: Candidate, prepared: Prepared) -> Candidate:
    chart, trend = prepared.chart, trial.trend

    def chunks() -> Iterator[Nodes]:
        for nodes in chain([prepared.nodes], prepared.more()):
            if trend and trend.is_shot:
                yield on_paths(nodes, trial, prepared)
            else:
                yield resmoothed(nodes, chart, trial.velocity) if trend else nodes

    if trend and trend.is_shot and not trial.layers:
        wide, free = trend.candidates()
        flows = (Linearised(nodes, chart, wide.part, prepared.noise) for nodes in chunks())
        trend = wide.shot(
            reduce(add, (flow.moments(wide.part.basis, free, wide.coefficients) for flow in flows)),
            free,
        ).over([])
    elif trend and not trend.is_shot:
        trend = trend.solved(
            reduce(
                add, (IntegralForm(nodes, chart).moments(trend.part.basis) for nodes in chunks())
            )
        )
    known = [trend.part] if trend else []
    layers = tuple(
        layer.refitted(layer.placement, (IntegralForm(nodes, chart, known) for nodes in chunks()))
        for layer in trial.layers
    )
    return replace(trial, trend=trend, layers=layers)
