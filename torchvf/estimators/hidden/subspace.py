"""A linear start: the few combinations of past readings and inputs that predict the next ones."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.hidden.system import System
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.regression import Moments

HORIZON = 24  # nodes of past, and as many of future: about a period of the motion
TURN = 0.2  # radians of the motion in one step: denser nodes are averaged
MAX_COLUMNS = 160  # in the past, so that many columns get a shorter one
RIDGE = 1e-9  # for each row: only rounding is damped
MIN_LENGTH = 4  # of a window: a past, a future, and a shift of both
ROUNDING = 1e-12
FASTEST = 2.0  # decay in one step: faster modes are noise, and make the drift stiff


class Subspace:
    """Subspace identification on the windows of measured columns, resampled to even steps."""

    def __init__(self, nodes: Nodes, chart: Chart) -> None:
        self.chart, self.step, self.measured = chart, nodes.step, nodes.y.shape[2]
        values, lengths = _evenly(nodes)
        moves = nodes.u.diff(dim=1)[nodes.valid[:, 1:]].square().sum() / (
            nodes.u[nodes.valid].square().sum() + 1e-300
        )
        fastest = max(float(chart.rate) * self.step, float(moves.sqrt()) / 2)
        stride = max(min(int(TURN / fastest), int(lengths.median()) // (2 * HORIZON)), 1)
        values, lengths = values.unfold(1, stride, stride).mean(3), lengths // stride
        self.step *= stride
        if lengths.median() < MIN_LENGTH:
            raise ValueError(
                f"hidden variables need runs of {MIN_LENGTH} samples or more without a gap, got "
                f"{int(lengths.median())}; the trajectories are too short"
            )
        self.inputs = values.shape[2] - self.measured
        shortest = max(int(lengths.median()) // 4, 1)
        self.horizon = min(HORIZON, shortest, max(MAX_COLUMNS // values.shape[2], 2))
        rows = values.unfold(1, 2 * self.horizon + 1, 1)  # (W, S, M + U, 2 p + 1)
        places = torch.arange(rows.shape[1], device=rows.device)
        self.rows = rows[places + 2 * self.horizon < lengths[:, None]]
        past, future = self.rows[..., : self.horizon].flatten(1), self.rows[..., self.horizon :]
        known = pad(future[:, self.measured :].flatten(1), (0, 1), value=1.0)
        self.future = future[:, : self.measured].mT.flatten(1)
        past = past - known @ _regression(known, past)
        predicted = past @ _regression(past, self.future)
        self.axes = torch.linalg.svd(predicted, full_matrices=False).Vh.T  # the largest first

    @property
    def most(self) -> int:
        """The widest state that the windows can show."""
        return min(self.horizon * self.measured, self.axes.shape[1])

    def system(self, width: int) -> System:
        """A linear drift with the identified poles. The inputs' gains are left at zero.

        An axis is a free response, so a shift along it by one step is the transition.
        """
        axes, measured = self.axes[:, :width], self.measured
        slopes = _logarithm(_regression(axes[:-measured], axes[measured:])) / self.step
        covariance = (self.future @ axes).T.cov().view(width, width)
        covariance = covariance + 1e-8 * (1 + covariance.trace()) * torch.eye(width).to(axes)
        mix, defining = _chain(slopes, axes[:measured], covariance)
        slopes = mix @ slopes @ torch.linalg.pinv(mix)
        slopes[slopes.abs() < ROUNDING * slopes.abs().max()] = 0
        for variable, row in enumerate(defining, self.measured):
            if row < self.measured:
                slopes[row] *= torch.arange(width, device=slopes.device) == variable
        rate = max(float(torch.linalg.eigvals(slopes).abs().mean()), float(self.chart.rate))
        table = pad(slopes.T / rate, (0, 0, 1, len(self.chart.angles) + self.inputs))
        table[1 + self.chart.angles] *= self.chart.angle_scale[:, None]
        return System.linear(table, rate, defining, self.inputs)

    def dead_time(self, column: int) -> float:
        """The longest time for which an input is of little use to an autoregression."""
        rows, targets = self.rows.flip(2), self.rows[:, : self.measured, -1]
        others = [i for i in range(self.measured, rows.shape[1]) if i != self.measured + column]
        known = [rows[:, : self.measured, 1 : self.horizon].flatten(1), rows[:, others].flatten(1)]
        lags = rows[:, self.measured + column]
        sums = Moments.of(pad(torch.cat([lags, *known], 1), (0, 1), value=1.0), targets, len(rows))
        costs = []
        for lag in range(lags.shape[1]):
            some = sums.of_columns(range(lag, len(sums.gram)))
            costs.append(float(some.residual(some.ridge(RIDGE * len(rows))).log().sum()))
        harmless = costs[0] + (costs[-1] - costs[0]) / 20
        return self.step * max(lag for lag, cost in enumerate(costs) if cost <= harmless)


def _regression(design: Tensor, targets: Tensor) -> Tensor:
    return Moments.of(design, targets, len(design)).ridge(RIDGE * len(design))


def _evenly(nodes: Nodes) -> tuple[Tensor, Tensor]:
    """Readings and inputs ``(W, S, M + U)`` at the typical step, and how many each window has."""
    lengths = (nodes.t[:, -1] / nodes.step + 1.5).long()
    times = nodes.step * torch.arange(int(lengths.max())).to(nodes.t).repeat(len(nodes), 1)
    after = torch.searchsorted(nodes.t.contiguous(), times).clamp(1, nodes.t.shape[1] - 1)
    first, last = nodes.t.gather(1, after - 1), nodes.t.gather(1, after)
    share = ((times - first) / (last - first)).nan_to_num().clamp(0, 1)[..., None]
    values = torch.cat([nodes.y, nodes.u], 2)
    first, last = (values.take_along_dim(rows[..., None], 1) for rows in (after - 1, after))
    return first.lerp(last, share), lengths


def _logarithm(transition: Tensor) -> Tensor:
    """A real generator with the same modes, none of which grows or flips its sign at each step."""
    values, modes = torch.linalg.eig(transition)
    logs = values.log()
    logs = torch.complex(logs.real.clamp(-FASTEST, 0), logs.imag * (values.imag != 0))
    return (modes * logs @ torch.linalg.pinv(modes)).real


def _chain(slopes: Tensor, sensors: Tensor, covariance: Tensor) -> tuple[Tensor, list[int]]:
    """The state as the readings and then the hidden variables, and the equation that defines each.

    A reading's rate comes first, where most of it is new. Later variables are only the new part of
    an earlier one's rate, which keeps a long chain well conditioned.
    """
    root = torch.linalg.cholesky(covariance)
    mix, defining = sensors, list[int]()
    while len(mix) < len(slopes):
        known, rates = mix @ root, mix @ slopes @ root
        new = rates - rates @ torch.linalg.pinv(known) @ known
        novelty = new.norm(dim=1) / rates.norm(dim=1).clamp(min=1e-300)
        novelty[: len(sensors)] *= 10
        novelty[defining] = -1
        row = int(novelty.argmax())
        if row < len(sensors) <= len(slopes) / 2:  # room for all rates, so they come in order
            row = int((novelty[: len(sensors)] > novelty[row] / 10).int().argmax())
        chosen = rates[row] if row < len(sensors) else new[row]
        chosen = torch.linalg.solve(root.T, chosen / chosen.norm().clamp(min=1e-300))
        mix, defining = torch.cat([mix, chosen[None] / 2]), [*defining, row]
    return mix, defining
