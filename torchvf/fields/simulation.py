"""Sample paths of ``dx = f dt + g dW``, in Itô's sense."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.fields import rollout
from torchvf.fields.forecasting.sensors import restored, straightened
from torchvf.fields.pointwise import Pointwise
from torchvf.fields.queries import as_inputs, as_states
from torchvf.model.posterior import normal
from torchvf.numerics.integrate import Velocity
from torchvf.numerics.stepping import rk4_step, stiffness
from torchvf.numerics.tracing import full_precision
from torchvf.numerics.windows import thin

TURN = 0.25  # a step times the drift's Jacobian: a relaxation's variance is then right within 1%
MAX_STEPS = 1_000_000  # some minutes' work
PROBES = 256  # states at which the Jacobian is read

Root = Callable[[Tensor, Tensor | None], Any]  # as `Field._kicks`
Noise = Callable[[Tensor], Tensor]  # from ``g`` (B, D, r) to unit noise (B, r, 1)


def has_kicks(field: Pointwise) -> bool:
    x, u = _probes(field, 1)
    return field._kicks(x, u) is not None


def simulate(field: Pointwise, x0: Any, t: Any, u: Any, seed: int) -> Tensor:
    """See `Field.simulate`."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed must be a whole number between 0 and 2**63 - 1, got {seed!r}")
    x0, like = as_states(x0, field.layout.names), field.chart.centre
    if not has_kicks(field):
        return rollout.rollout(field, x0, t, u, True, rollout.TOLERANCE, rollout.MAX_STEPS)
    own, field, batch = field, straightened(field), x0.shape[:-1]
    starts = x0.reshape(-1, field.dim).to(like)
    starts = starts if own is field else own.chart.warped(starts)
    times, backward = rollout.time_rows(t, batch)
    if backward:
        raise ValueError("the times must rise: a path under random kicks cannot be run backward")
    f, g, given, timing = rollout.oriented(field), field._kicks, None, field.timing
    if callable(u):
        if timing and timing.delay.any():
            raise ValueError("the inputs of this field act after delays; give u as an array")

        def law(now: Tensor, x: Tensor, given: Any = u) -> Any:
            return given(now, restored(own, x))

        (f, tags), (g, _) = (rollout._closed_loop(field, each, law, x0, times) for each in (f, g))
        u, timing = tags, None
    elif (u := as_inputs(u, field.layout.input_names)) is not None:
        u = rollout.input_paths(u, batch, times.shape[1]).to(like)
        if timing and u.shape[1] > 1:
            times, u, given = timing.schedule(times, u)
    generator = torch.Generator().manual_seed(int(seed))

    def noise(root: Tensor) -> Tensor:
        return normal((len(root), root.shape[2], 1), generator, root)

    paths = sample_paths(field, f, g, noise, starts, times, u, timing.held if timing else None)
    paths = paths if given is None else paths.take_along_dim(given[..., None].to(like.device), 1)
    return restored(own, paths).to(x0).reshape(*batch, paths.shape[1], field.dim)


def sample_paths(
    field: Pointwise,
    f: Velocity,
    g: Root,
    noise: Noise,
    x: Tensor,
    times: Tensor,
    u: Tensor | None,
    held: Tensor | None,
) -> Tensor:
    """``(B, m, D)`` from ``x`` at ``times`` ``(B, m)``, under inputs ``(B, 1 or m, U)``.

    ``held`` marks those of the last inputs that keep their value between the times.
    Each step draws its kick at its start, and spreads it evenly over a Runge-Kutta step.
    """
    lengths = times.detach().diff()
    counts = (lengths.amax(0) / _step(field)).ceil().long() if len(x) else 0 * lengths.sum(0).long()
    if (total := int(counts.sum())) > MAX_STEPS:
        raise ValueError(
            f"these times would take {total:,} steps, past the limit of {MAX_STEPS:,}; check "
            "their unit, or simulate in several calls"
        )
    ramps = 1 if held is None or u is None else ~pad(held, (u.shape[2] - len(held), 0))
    u = None if u is None else u.expand(*times.shape, -1)

    def inputs(j: int, share: float) -> Any:
        return None if u is None else u[:, j] + share * ramps * (u[:, j + 1] - u[:, j])

    path = [x]
    with full_precision(x.device):
        for j, count in enumerate(counts.tolist()):
            step = (lengths[:, j, None] / max(count, 1)).to(x)
            for i in range(count):
                stages = [inputs(j, (i + share) / count) for share in (0.0, 0.5, 1.0)]
                root = g(x, stages[0])
                push = torch.bmm(root, noise(root))[..., 0] / step.clamp(min=1e-30).sqrt()
                x = rk4_step(lambda x, u: f(x, u) + push, x, step, stages)  # noqa: B023
            path.append(x)
    return torch.stack(path, 1)


def _probes(field: Pointwise, count: int) -> tuple[Tensor, Tensor | None]:
    """States and inputs on the data."""
    chart, envelope = field.chart, field.envelope
    rows = thin(len(envelope.points), count)
    u = envelope.inputs[rows] * chart.input_scale + chart.input_centre
    return chart.decode(envelope.points[rows]), u if u.shape[1] else None


@torch.no_grad()
def _step(field: Pointwise) -> float:
    (x, u), scale = _probes(field, PROBES), 1e3 * field.chart.scale  # wide nudges, for float32
    pace = stiffness(lambda z: field._velocity(z * scale, u, True) / scale, x / scale)
    return TURN / max(pace, float(field.chart.rate))
