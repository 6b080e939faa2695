"""From a fitted field to its `Equations`."""

import torch
from torch import Tensor, nn

from torchvf.data.layout import Layout, listed
from torchvf.fields.equations.expansion import written_trend
from torchvf.fields.equations.local import written_laws
from torchvf.fields.equations.result import Equations
from torchvf.fields.equations.ridges import written_joint
from torchvf.fields.pointwise import Pointwise
from torchvf.model.chart import Chart
from torchvf.model.local import Local
from torchvf.model.ridges import JointModel
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Trend
from torchvf.model.written import Equation

SECONDS = {"s": 1.0, "min": 60.0, "h": 3600.0, "day": 86_400.0, "year": 365.25 * 86_400}
MAX_RATE = 10.0  # per unit of time: the longest unit in which the data move no faster is natural
MAX_REST = 0.5  # of a velocity: with more beside it, a formula is no equation of that column
ROUNDING = 1e-4  # of a velocity, in float32 too


def has_equations(field: Pointwise) -> bool:
    """Whether it is of a kind that `read_equations` takes."""
    model = getattr(field, "model", None)
    return isinstance(model, SmoothModel) or hasattr(model, "written")


@torch.no_grad()
def read_equations(field: Pointwise, time_unit: str | None) -> Equations:
    """See `Field.equations`."""
    layout, chart = field.layout, field.chart
    if not has_equations(field):
        raise TypeError(
            f"this {type(field).__name__} has no equations, since it is not built from formulas; "
            "fit a SmoothField to the same data"
        )
    model = field.get_submodule("model")
    is_whole = hasattr(model, "written") or isinstance(model, JointModel)
    parts = [model] if is_whole else getattr(model, "parts")  # noqa: B009
    parts = [model.summary] if "summary" in model._modules else parts
    found = {part: _written(part, chart, layout) for part in parts}
    rest = _rest(field, [part for part in parts if found[part]])
    equations = [
        equation
        for part in parts
        for equation in found[part]
        if rest[list(equation.outputs)].median() <= MAX_REST or _is_given(equation)
    ]
    covered = {output for equation in equations for output in equation.outputs}
    shares = [share if k in covered else 1.0 for k, share in enumerate(rest.tolist())]
    time_unit = _unit(layout, float(chart.rate), time_unit, any(map(_is_given, equations)))
    factor = SECONDS[time_unit] if time_unit else 1.0
    equations = [_faster(each, factor) for each in equations]
    return Equations(equations, layout, shares, time_unit, _cautions(field, factor) * bool(covered))


def _cautions(field: Pointwise, factor: float) -> list[str]:
    """What else the field knows, without which its equations would mislead."""
    delays = field.timing.delay.tolist() if field.timing else []
    cautions = [
        f"{name} stands for its value a time of {delay / factor:.4g} earlier."
        for name, delay in zip(field.layout.input_names, delays, strict=False)
        if delay
    ]
    if "kicks" in field._modules:
        cautions.append("This is the drift. The dynamics are also noisy: see field.diffusion.")
    if field.report.finding in ("incomplete", "noise"):
        cautions.append("The report says not to trust this field, nor then its equations.")
    return cautions


def _written(part: nn.Module, chart: Chart, layout: Layout) -> list[Equation]:
    if hasattr(part, "written"):
        return part.written(chart, layout)  # type: ignore[operator]
    if isinstance(part, Local):
        return written_laws(part, chart, layout)
    if isinstance(part, JointModel):
        return written_joint(part, chart, layout)
    return written_trend(part, chart, layout) if isinstance(part, Trend) else []


def _rest(field: Pointwise, parts: list[nn.Module]) -> Tensor:
    """``(D,)``: the RMS of what the field adds to these parts on the data, over its own."""
    chart, envelope = field.chart, field.envelope
    x, arguments = chart.decode(envelope.points), envelope.arguments(chart)
    u = envelope.inputs * chart.input_scale + chart.input_centre
    whole = field(x, u=u if u.shape[1] else None, pull=False)
    values = (p(arguments, False) if p is field._modules["model"] else p(arguments) for p in parts)
    own = chart.decode_change(sum(values, torch.zeros_like(envelope.points)), x)
    share = ((whole - own).norm(dim=0) / whole.norm(dim=0)).nan_to_num()
    return share * (share > ROUNDING)


def _is_given(equation: Equation) -> bool:
    return any(summand.std is None for summand in equation.summands)


def _unit(layout: Layout, rate: float, wanted: str | None, is_given: bool) -> str | None:
    """The unit of time to write in. The parameters of given equations stay per second."""
    if wanted is None:
        natural = [unit for unit, length in SECONDS.items() if rate * length <= MAX_RATE]
        return layout.time_unit and (natural[-1] if natural and not is_given else "s")
    if layout.time_unit is None:
        raise ValueError(
            "time_unit is for data on dates or durations; these times were plain numbers, and "
            "the equations are in their unit"
        )
    if wanted not in SECONDS:
        raise ValueError(f"time_unit must be one of {listed(SECONDS)}, got {wanted!r}")
    return wanted


def _faster(equation: Equation, factor: float) -> Equation:
    summands = [
        each._replace(coefficient=factor * each.coefficient, std=each.std and factor * each.std)
        for each in equation.summands
    ]
    return equation._replace(summands=summands)
