"""A user's equations, checked and matched with the data's columns."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import nan
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.data.layout import Layout, checked_names, default_names, listed
from torchvf.estimators.parametric.terms import GivenFormulas, GivenModule
from torchvf.inference.integral import Basis
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.model.chart import Chart
from torchvf.model.convention import convention
from torchvf.model.formula import Formula, parse
from torchvf.model.symbolic import user_values

MAX_STATES = 2 * MAX_WIDTH  # the filter costs the cube of their number, in each of many starts
MAX_PARAMETERS = 100  # each costs two passes over the data in every step
AS_INPUT = "give the time, or the forcing itself, as an input u"

Source = dict[str, str] | nn.Module
Start = dict[str, Any]  # numbers, or nested lists for a module's tensors


@dataclass(frozen=True)
class Law:
    """The velocity of the measured columns and then of the hidden ones, in the user's units."""

    layout: Layout
    parameters: tuple[str, ...]
    velocity: Callable[[Tensor, Tensor], Tensor]  # states and inputs (B, D + U), values (P,)
    term: Callable[[Chart, Tensor], GivenFormulas | GivenModule]  # at these values
    guess: Tensor  # (P + H,) for the parameters and the hidden states; NaN where there is none

    @property
    def measured(self) -> int:
        return len(self.layout.observed)

    def drift(self, chart: Chart, values: Tensor) -> Basis:
        """In working coordinates."""
        return lambda arguments: self.velocity(user_values(chart, arguments), values) / chart.scale


def checked_source(model: Any) -> Source:
    if isinstance(model, nn.Module):
        convention(model)
        return model
    if not isinstance(model, Mapping) or not model:
        raise TypeError(
            "expected the model as an nn.Module, or as a formula for each state, like "
            f"{{'x': 'v', 'v': '-k*x'}}; got {model!r:.60}"
        )
    _check_count(len(model), MAX_STATES, "states")
    texts = {str(k): str(text) if isinstance(text, Real) else text for k, text in model.items()}
    return {name: parse(text).text for name, text in texts.items()}


def checked_start(start: Any) -> Start:
    if not isinstance(start, Mapping):
        raise TypeError(
            f"start must map names to first guesses, like {{'k': 2}}; got {start!r:.60}"
        )
    checked = {}
    for name, value in start.items():
        try:
            guess = torch.as_tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            guess = torch.tensor(nan)
        if not guess.isfinite().all():
            raise ValueError(f"start needs a finite number for {name!r}, got {value!r:.60}")
        checked[str(name)] = guess.tolist()
    return checked


def law_of(
    source: Source, states: Sequence[str] | None, start: Start, layout: Layout, like: Tensor
) -> Law:
    """For data with this ``layout``; ``states`` are the names of a module's columns."""
    if layout.embedding or layout.grid:
        kind = "delays" if layout.embedding else "a grid"
        raise ValueError(f"given equations do not go with {kind}; pass the columns as measured")
    if isinstance(source, nn.Module):
        return _of_module(source, states, start, layout, like)
    return _of_formulas({name: parse(text) for name, text in source.items()}, start, layout, like)


def _of_formulas(formulas: dict[str, Formula], start: Start, layout: Layout, like: Tensor) -> Law:
    used = dict.fromkeys(name for formula in formulas.values() for name in formula.names)
    layout = _widened(layout, tuple(formulas))
    if layout.input_names == default_names(1, "u") and "u" in used and "u" not in formulas:
        layout = replace(layout, input_names=("u",))
    variables = (*layout.names, *layout.input_names)
    parameters = tuple(name for name in used if name not in variables)
    if clock := {"t", layout.time_name} & {*parameters}:
        raise ValueError(
            f"the model names the time {clock.pop()!r}, but a field has none; {AS_INPUT}"
        )
    if idle := [name for name in layout.input_names if name not in used]:
        raise ValueError(
            f"the data have the inputs {listed(idle)}, which no equation names; use them, or leave "
            f"them out. The other names, {listed(parameters)}, are taken for parameters"
        )
    ordered = [formulas[name] for name in layout.names]

    def velocity(values: Tensor, constants: Tensor) -> Tensor:
        named = dict(zip((*variables, *parameters), (*values.T, *constants), strict=True))
        zero = torch.zeros_like(values[:, 0])
        return torch.stack([formula(named) + zero for formula in ordered], 1)

    def term(chart: Chart, values: Tensor) -> GivenFormulas:
        constants = dict(zip(parameters, values.tolist(), strict=True))
        return GivenFormulas.given(ordered, variables, constants, chart)

    unknown = {name: like.new_tensor(nan) for name in parameters}
    return Law(layout, parameters, velocity, term, _guess(unknown, start, layout, like))


def _of_module(
    module: nn.Module, states: Sequence[str] | None, start: Start, layout: Layout, like: Tensor
) -> Law:
    if layout.input_names and not convention(module).inputs:
        raise ValueError(f"the data have inputs, so {type(module).__name__}.forward needs a `u`")
    held = GivenModule().hold(module).to(like.device)
    own = {name: held.net.get_parameter(name) for name in held.shapes}
    _check_count(sum(value.numel() for value in own.values()), MAX_PARAMETERS, "parameters")
    now = torch.cat([like[:0], *(value.flatten() for value in own.values())])
    widths = [len(states)] if states else range(len(layout.names), MAX_STATES + 1)
    width = _width(held, now, widths, len(layout.input_names))
    if states is None:
        states = (*layout.names, *default_names(width - len(layout.names), "h"))
    layout = _widened(layout, checked_names(states, width))
    held.order = torch.tensor([states.index(name) for name in layout.names], device=like.device)

    def term(chart: Chart, values: Tensor) -> GivenModule:
        fitted = deepcopy(held)
        fitted.chart, fitted.constants = deepcopy(chart), values.clone()
        fitted.coefficients = torch.eye(width).to(values)
        return fitted

    parameters = tuple(
        f"{name}[{i}]" if value.numel() > 1 else name
        for name, value in own.items()
        for i in range(value.numel())
    )
    return Law(layout, parameters, held.velocity, term, _guess(own, start, layout, like))


def _width(held: GivenModule, now: Tensor, widths: Sequence[int], inputs: int) -> int:
    """The narrowest of these states that the module maps to velocities."""
    faults, kind = [], type(held.net).__name__
    for width in widths:
        held.order = torch.arange(width, device=now.device)
        values = torch.linspace(0.5, 1, (MAX_STATES + 1) * (width + inputs)).to(now)
        try:
            first, later = (
                held.velocity(values.view(-1, width + inputs), now, t) for t in (0, 0.7)
            )
        except (IndexError, RuntimeError, ValueError) as fault:
            faults.append(fault)
            continue
        if not first.allclose(later, equal_nan=True):
            raise ValueError(f"{kind} depends on the time, but a field has none; {AS_INPUT}")
        return width
    raise ValueError(
        f"expected {kind} to map states (B, D) to velocities (B, D), but for D = {widths[0]}: "
        f"{faults[0]}. Does it read columns as x[:, 0], and does `states` name them all?"
    ) from faults[0]


def _widened(layout: Layout, states: tuple[str, ...]) -> Layout:
    """With the states that no column has. Columns without names are the first states."""
    _check_count(len(states), MAX_STATES, "states")
    names = layout.names
    if names == default_names(len(names)) and not {*names} <= {*states}:
        if len(names) > len(states):
            raise ValueError(
                f"the data have {len(names)} columns, but the model has only {listed(states)}; "
                "each column needs an equation"
            )
        names = states[: len(names)]
    if strangers := [name for name in names if name not in states]:
        raise ValueError(
            f"the model has equations for {listed(states)}, but none for the columns "
            f"{listed(strangers)}; name them as in the model, leave them out, or make them inputs"
        )
    if driven := [name for name in states if name in layout.input_names]:
        raise ValueError(f"the model has equations for {listed(driven)}, which are inputs")
    hidden = tuple(name for name in states if name not in names)
    return replace(layout, names=names + hidden, hidden=len(hidden))


def _guess(own: Mapping[str, Tensor], start: Start, layout: Layout, like: Tensor) -> Tensor:
    _check_count(len(own), MAX_PARAMETERS, "parameters")
    if not own:
        raise ValueError(
            "the model has no unknown parameter to fit: in a formula, that is any name which is no "
            "state or input, and in a module, an nn.Parameter that requires a gradient"
        )
    guesses = {**own, **dict.fromkeys(layout.names[len(layout.observed) :], like.new_tensor(nan))}
    for name, value in start.items():
        if name not in guesses:
            close = "".join(f"; is {each!r} meant?" for each in get_close_matches(name, guesses, 1))
            raise ValueError(
                f"start names {name!r}, but the parameters and hidden states are "
                f"{listed(guesses)}{close}"
            )
        given, shape = like.new_tensor(value), guesses[name].shape
        if given.numel() not in (1, shape.numel()):
            raise ValueError(f"expected a start of shape {tuple(shape)} for {name!r}, got {value}")
        guesses[name] = given.flatten().expand(shape.numel())
    return torch.cat([guess.flatten() for guess in guesses.values()])


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(
            f"a model may have {most} {what}, but this one has {count:,}; for a larger one, fit a "
            "SmoothField or train a NeuralODE"
        )
