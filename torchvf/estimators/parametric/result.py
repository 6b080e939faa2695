"""A fit of given equations as the parts of an ordinary field, and the figures of its report."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.data.trajectories import Trajectories
from torchvf.estimators.findings import findings
from torchvf.estimators.parametric.identifiability import unread
from torchvf.estimators.parametric.laws import Law
from torchvf.estimators.parametric.problem import cut, on
from torchvf.estimators.parametric.rest import WithRest
from torchvf.estimators.stochastic.result import Kicked, Tracks
from torchvf.inference.condensing import WINDOW
from torchvf.inference.parameters import Fit, improve
from torchvf.inference.preparation import Prepared, hold_out
from torchvf.inference.validation import Validation
from torchvf.model.chart import Chart
from torchvf.model.diffusion import Diffusion
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.model.noise import NoiseLaw
from torchvf.model.posterior import SparsePosterior, square_root
from torchvf.model.smooth import SmoothModel
from torchvf.model.symbolic import JointPosterior
from torchvf.model.terms import Term

PIECES = 3  # a short record is cut into this many, so that one can be held out
HORIZON = 16.0  # of held-out rollouts, over the data's rate, as for a `SmoothField`
WHITE = 1.25  # most redundancy of misses that are noise: kicks that persist are the model's error


def anchored(law: Law, fit: Fit) -> Fit:
    """States that no equation reads start at their guess, or at zero: any start fits as well."""
    nodes, chart = fit.linear.nodes, fit.model.chart
    wanted = pad(law.guess[len(law.parameters) :].nan_to_num(), (law.measured, 0))
    shift = (chart.encode(wanted) - nodes.x[:, :1]) * unread(law, fit)
    return on(fit, nodes.on_path(nodes.x + shift))


def model_of(law: Law, fit: Fit, errors: Tensor, covariance: Tensor) -> SmoothModel:
    count, rest = len(law.parameters), fit.parameters
    term = law.term(fit.model.chart, rest.values[:count])
    term.errors = errors.clone()
    term.posterior = JointPosterior(root=square_root(covariance[:count, :count]))
    parts: list[Term] = [term]
    if isinstance(rest, WithRest):
        roots = (rest.mixtures @ square_root(covariance[count:, count:])).transpose(0, 1)
        rows = torch.arange(roots.shape[1], device=roots.device).expand(len(roots), -1)
        posterior = SparsePosterior(rows=rows, roots=roots, is_joint=True)
        parts.append(rest.kernels.with_posterior(posterior))
    return SmoothModel.of(parts)


def chart_of(fit: Fit, measured: Chart) -> Chart:
    """With the noise that the fit found, and its law where that grows with the value."""
    chart, law = fit.model.chart, getattr(measured, "noise_law", None)
    if law is not None:
        room = (0, len(chart.scale) - len(measured.scale))
        law = NoiseLaw(**{k: pad(v, room, value=k != "power") for k, v in law.named_buffers()})
    return chart.with_parts(noise=fit.model.noise * chart.scale, noise_law=law)


def diffusion_of(fit: Fit) -> Diffusion | None:
    kicks, nodes = fit.model.kicks, fit.linear.nodes
    if not kicks.any() or fit.redundancy > WHITE:
        return None
    return Diffusion(
        axes=torch.eye(len(kicks)).to(kicks),
        constant=kicks.diag(),
        entries=kicks[:0].long(),
        bounds=kicks.new_zeros(2, nodes.arguments(fit.model.chart).shape[2]),
    )


def judged(
    law: Law,
    fit: Fit,
    data: Trajectories,
    prepared: Prepared,
    model: SmoothModel,
    validation: Nodes | None,
) -> tuple[Envelope, dict[str, Any]]:
    """The envelope, and the `findings` of parameters that never saw the held-out windows.

    ``prepared`` is of the measured columns, and ``validation`` is on the fit's paths.
    """
    chart, paths = chart_of(fit, prepared.chart), fit.linear.smoothed()
    nodes = cut(paths, max(min(paths.count // PIECES + 2, 2 * WINDOW), 3))
    train, held, trial = nodes, validation, fit
    if held is None:
        out = hold_out(nodes)
        train, held = nodes[~out], nodes[out]
        trial = improve(on(fit, train), 2) if len(held) else fit
    columns = prepared.condenser.columns._replace(noise=fit.model.noise)
    condenser = replace(prepared.condenser, chart=chart, columns=columns)
    prepared = replace(prepared, condenser=condenser, nodes=nodes, train=train, held=held)
    envelope, size = Envelope.around(nodes, chart), len(fit.parameters.values)
    rival = model_of(law, trial, 0 * fit.parameters.values, paths.x.new_zeros(size, size))
    kicked, diffusion = None, diffusion_of(fit)
    if diffusion and len(held):
        tracks = _tracks(on(trial, held))
        kicked = Kicked(prepared, model, rival, diffusion, {}, *tracks[:2], tracks)
    rollouts = Validation(prepared, envelope, HORIZON)
    if law.layout.hidden:  # errors are shares of the measured columns' spread
        rollouts.variance = nodes.y[nodes.valid][:, : law.measured].var(0).mean().clamp(min=1e-24)
    found = findings(data, prepared, rollouts, model, rival, kicked)
    noise = fit.model.noise[: law.measured].square().mean() / rollouts.variance
    return envelope, found | {"hidden": law.layout.hidden, "sample_noise": float(noise) ** 0.5}


def _tracks(fit: Fit) -> Tracks:
    linear, x = fit.linear, fit.linear.nodes.x
    before, after = linear.kalman.predict(linear.observation[1], linear.forcing)
    variance = torch.stack(linear.kalman.predicted, 1).diagonal(dim1=2, dim2=3)
    return Tracks(x + before, variance, x + after, linear.smoothed().x)
