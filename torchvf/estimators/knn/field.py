"""`KNNField`: the paper's nearest-neighbour estimator, refined or to the letter."""

from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor

from torchvf.data.trajectories import with_validation
from torchvf.estimators.base import Estimate, Estimator
from torchvf.estimators.knn.calibration import PaperFit, as_grid
from torchvf.estimators.knn.paper import PaperModel, Settings
from torchvf.estimators.knn.tuning import MAX_NEIGHBORS, estimate_patches
from torchvf.estimators.stochastic.local import guided_patches
from torchvf.estimators.stochastic.result import Kicked
from torchvf.estimators.wide.fits import Laws
from torchvf.estimators.wide.neighbors import estimate_local_patches
from torchvf.inference.preparation import Prepared
from torchvf.inference.validation import Validation
from torchvf.model.drift import Forward
from torchvf.model.envelope import Envelope


class KNNField(Estimator, tag="knn-field"):
    """A vector field from the velocities of neighbouring samples.

    By default it fits local polynomials to neighbouring cells of samples, blends them into a
    continuous field, and tunes itself on held-out data. ``refine=False`` is the estimator of
    Henneuse (arXiv:2503.08355) to the letter, for trajectories on one even grid of times.

    Args:
        refine: use the refined estimator.
        split: estimate the flow on the first half of the trajectories, the rest on the second.
        flow_neighbors, flow_window: the starts and the times that the flow averages.
        lags: the lags on each side that a derivative uses.
        neighbors: the trajectories that a query averages; if refined, the cells of a local fit.
        start_dimension: the dimension ``b`` of the set of starts.
        seed: of the choice of held-out data and of the cells.
        learnable: give the field parameters that an optimiser can train further.

    A setting left as ``None`` is tuned. All from ``split`` to ``start_dimension``, except
    ``neighbors``, need ``refine=False``.

    >>> from torchvf.systems import pendulum
    >>> y, t, x0 = pendulum().sample(40, 40, noise=0.01)
    >>> KNNField().fit(y, t)([0.5, 1.0]).round()
    tensor([ 1., -1.], dtype=torch.float64)
    >>> paper = KNNField(refine=False, flow_neighbors=1, flow_window=1, lags=1, neighbors=3)
    >>> paper.fit(y, t, x0=x0)([0.5, 1.0]).round()
    tensor([ 1., -1.], dtype=torch.float64)
    """

    _fits_kicks = True

    def __init__(
        self,
        *,
        refine: bool = True,
        split: bool = False,
        flow_neighbors: int | None = None,
        flow_window: int | None = None,
        lags: int | None = None,
        neighbors: int | None = None,
        start_dimension: float | None = None,
        seed: int = 0,
        learnable: bool = False,
    ) -> None:
        super().__init__(seed=seed, learnable=learnable)
        self.refine, self.split, self.start_dimension = refine, split, start_dimension
        self.flow_neighbors, self.flow_window = flow_neighbors, flow_window
        self.lags, self.neighbors = lags, neighbors
        self._seeks_laws = "where filled" if refine and neighbors is None else "never"
        self._check_settings()

    def fit(
        self,
        y: Any,
        t: Any = None,
        u: Any = None,
        *,
        validation: Any = None,
        axes: str = "ntd",
        x0: Any = None,
    ) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is tuned on and never fitted.
        ``x0`` ``(n, D)`` gives ``refine=False`` the exact starts, in place of the first samples.
        """
        self._check_settings()
        if self.refine:
            if x0 is not None:
                raise ValueError(
                    "x0 belongs to refine=False; the refined estimator needs no starts"
                )
            return super().fit(y, t, u, validation=validation, axes=axes)
        data, validation = with_validation(y, t, u, validation, axes)
        with torch.inference_mode(False), torch.no_grad():
            grid = as_grid(data, x0)
            paper = PaperFit(grid, self.split, self._counts(), self.start_dimension, self.seed)
            report = paper.run(data, validation)
        self._adopt(data.layout, report, **dict(paper.named_children()))
        return self

    def _estimate(
        self, prepared: Prepared, rollouts: Validation, structure: Laws | None = None
    ) -> Estimate:
        if not self.refine:
            raise ValueError("the paper's estimator, refine=False, is fitted to trajectories alone")
        if structure:
            return Estimate(*estimate_local_patches(structure))
        return estimate_patches(prepared, rollouts, self._counts().get("neighbors"), self.seed)

    def _under_kicks(self, kicked: Kicked, envelope: Envelope) -> Estimate:
        model, chosen = guided_patches(kicked, envelope, self._counts().get("neighbors"), self.seed)
        return Estimate(model, kicked.trial, chosen | {"diffusion": kicked.settings["diffusion"]})

    def _driven_by(self, model: Forward, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        if not isinstance(self.model, PaperModel):
            return super()._driven_by(model, x, u, pull)
        if "directions" not in self._modules:
            return model(x, False)
        learnt = self.directions.forward(self.chart.encode(x), self.change)
        return model(x, False) + self.chart.decode_change(learnt)

    def _counts(self) -> dict[str, int]:
        values = {name: getattr(self, name) for name in Settings._fields}
        return {name: int(value) for name, value in values.items() if value is not None}

    def _check_settings(self) -> None:
        for name in (*Settings._fields, "start_dimension"):
            if (value := getattr(self, name)) is None:
                continue
            kind, word = (Integral, "integer") if name in Settings._fields else (Real, "number")
            if isinstance(value, bool) or not isinstance(value, kind):
                raise TypeError(f"{name} must be a positive {word} or None, got {value!r}")
            if not 0 < float(value) < torch.inf:
                raise ValueError(f"{name} must be a positive {word} or None, got {value!r}")
        if self.refine and (self.neighbors or 0) > MAX_NEIGHBORS:
            raise ValueError(
                f"neighbors must be at most {MAX_NEIGHBORS} cells, got {self.neighbors}"
            )
        names = ("split", "flow_neighbors", "flow_window", "lags", "start_dimension")
        if self.refine and (given := [name for name in names if getattr(self, name)]):
            raise ValueError(
                f"only the paper's estimator takes {', '.join(given)}: pass refine=False"
            )
