"""Whether the dynamics are noisy, and so whether a fit is to its filter or to free runs."""

from dataclasses import replace

import torch

from torchvf.estimators.hidden.growth import Growth
from torchvf.estimators.hidden.moves import (
    miss_ahead,
    on_paths,
    settled,
    system_of,
)
from torchvf.inference.parameters import Fit, improve

FIRST_KICKS = 0.3  # of a variable's size, over one radian of the motion
UNEXPLAINED = 0.5  # of the readings' spread: inputs that leave more do not set the motion
REAL_KICKS = 20.0  # in −2 log p: kicks that gain less are dropped
FREER = 0.7  # of the squared miss of a run ahead: what a fit without kicks must reach
WHITE = 1.1  # a `Fit.redundancy` below which the misses hold nothing more to explain
NOTABLE = 0.05  # of the spread: free runs that miss by less are left as they are
ROUNDS = 7  # of growth after such a change


def without_idle_kicks(fit: Fit) -> Fit:
    """The fit with no kicks at all, if the data do not call for them."""
    still = on_paths(replace(fit.with_noise(kicks=0 * fit.model.kicks), is_causal=False), 1)
    still = settled(still, 5) if still.misfit < 2 else still
    return still if still.deviance < fit.deviance + REAL_KICKS else fit


def freed(fit: Fit, growing: Growth) -> Fit:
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
    free = growing.grown(settled(replace(on_paths(free, 2), runs_free=True)), ROUNDS)
    return free if miss_ahead(free) < FREER * missed else fit


def with_real_kicks(fit: Fit, growing: Growth) -> Fit:
    """The reverse of `freed`: a fit to free runs gives way to kicks that explain its misses."""
    nodes, read = fit.linear.nodes, fit.model.sensors
    variance, missed = nodes.y[nodes.valid][:, read].var(0).mean(), miss_ahead(fit)
    if fit.redundancy < 2 * WHITE or missed < NOTABLE**2 * variance:
        return fit
    system = system_of(fit)
    kicks = (missed * system.rate) ** 0.5 * (torch.as_tensor(fit.model.slack) > 0).to(nodes.x)
    loose = fit.with_noise(noise=fit.model.noise / 3, kicks=kicks)
    loose = settled(replace(loose, is_causal=True, runs_free=False), 20)
    if loose.redundancy > WHITE or missed < FREER * miss_ahead(loose):
        return fit
    return growing.grown(loose, ROUNDS)
