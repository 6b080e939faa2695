"""`ParametricField`: known equations with unknown parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import nn

from torchvf.data.layout import checked_names
from torchvf.data.trajectories import with_validation
from torchvf.estimators.base import Estimator, fitting_mode
from torchvf.estimators.parametric.fitting import fit_law
from torchvf.estimators.parametric.laws import Source, checked_source, checked_start, law_of
from torchvf.estimators.parametric.terms import GivenFormulas, GivenModule
from torchvf.fields.report import Report


class ParametricField(Estimator, tag="parametric-field"):
    """Your equations, with their unknown parameters fitted. States without a column are hidden.

    >>> from torchvf import Trajectories, systems
    >>> y, t, _ = systems.van_der_pol().sample(4, 60, noise=0.03)
    >>> model = {"x": "v", "v": "mu*(1 - x^2)*v - k*x"}
    >>> field = ParametricField(model).fit(Trajectories(y[..., :1], t, names=["x"]))
    >>> value, std = field.estimates["k"]
    >>> abs(value - 1) < 3 * std < 0.05
    True

    Args:
        model: a formula for each state's velocity, in which every name that is no state or input
            is a parameter; or an ``nn.Module`` from states ``(B, D)`` to velocities, whose
            trainable parameters are fitted on a copy. ``None`` makes a field to load a state into.
        start: first guesses by name, for any parameters and hidden states. Others are tried too.
        rest: whether kernels learn what the model leaves.
        states: the names of a module's columns. By default the measured ones come first.
    """

    def __init__(
        self,
        model: Mapping[str, str] | nn.Module | None = None,
        start: Mapping[str, Any] | None = None,
        rest: bool = False,
        *,
        states: Sequence[str] | None = None,
        seed: int = 0,
        learnable: bool = False,
    ) -> None:
        super().__init__(seed=seed, learnable=learnable)
        if states is not None and not isinstance(model, nn.Module):
            raise TypeError("states names the columns of an nn.Module; formulas name their own")
        # In a tuple, so that the user's module is no part of the field.
        self._source: tuple[Source, ...] = () if model is None else (checked_source(model),)
        self._states = None if states is None else checked_names(states, len(states))
        self.start, self.rest = checked_start({} if start is None else start), bool(rest)

    def fit(
        self, y: Any, t: Any = None, u: Any = None, *, validation: Any = None, axes: str = "ntd"
    ) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        Columns are matched with the model's states by name; without names they are the first ones.
        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is judged on and never fitted.
        """
        if not self._source:
            raise ValueError(
                "there is no model to fit: call ParametricField({'x': '-k*x'}).fit(...)"
            )
        data, validation = with_validation(y, t, u, validation, axes)
        with fitting_mode(data.y.device):
            law = law_of(self._source[0], self._states, self.start, data.layout, data.t)
            found, parts = fit_law(law, data, validation, self.rest, self.seed)
        self._adopt(law.layout, Report(type(self).__name__, **found), **parts)
        return self

    def fit_velocities(self, *_: Any, **__: Any) -> Self:
        """Not offered: to measured velocities, given equations are an ordinary curve fit."""
        raise TypeError(
            "a ParametricField is fitted to trajectories; for measured velocities use "
            "SmoothField().fit_velocities, or scipy.optimize.curve_fit"
        )

    @property
    def estimates(self) -> dict[str, Any]:
        """``name -> (value, std)``: floats, or tensors for a module's larger parameters.

        The standard error is infinite where the data do not determine the parameter.
        """
        return self._law.estimates()

    @property
    def module(self) -> nn.Module:
        """A float64 copy of the given module, with the fitted parameters."""
        if not isinstance(law := self._law, GivenModule):
            raise TypeError("this field was given formulas and no module; see field.equations()")
        return law.thawed()

    def save(self, path: Any) -> None:
        if isinstance(self._law, GivenModule):
            raise TypeError(
                f"a file of tensors cannot rebuild a {type(self._law.net).__name__}; keep the "
                "field's state_dict, and load it into ParametricField(module)"
            )
        super().save(path)

    @property
    def _law(self) -> GivenFormulas | GivenModule:
        self._fitted()
        return self.get_submodule("model.part0")  # type: ignore[return-value]

    def _describe(self) -> dict[str, Any]:
        source = next(iter(self._source), None)
        formulas = source if isinstance(source, dict) else None
        return super()._describe() | {"formulas": formulas}

    def _restore(self, description: dict[str, Any]) -> None:
        if description["formulas"] is not None:
            self._source = (checked_source(description["formulas"]),)
        elif description["fit"] and not isinstance(next(iter(self._source), None), nn.Module):
            raise ValueError("this state is of a module; load it into ParametricField(module)")
        super()._restore(description)
        if description["fit"] and isinstance(module := self._source[0], nn.Module):
            self.model.part0 = GivenModule().hold(module)
