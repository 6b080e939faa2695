"""When the recorded inputs act: held or ramped between their samples, and after a dead time."""

from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.model.fitted import Fitted
from torchvf.numerics.windows import owners

SAME_TIME = 1e-6  # of a delay: a time that it carries this near to a sample's is that sample's


class Schedule(NamedTuple):
    """The inputs that act, at all times at which they turn."""

    times: Tensor  # (B, n)
    u: Tensor  # (B, n, U)
    given: Tensor  # (B, m) where the user's times are among these


class Timing(Fitted, tag="timing"):
    """Before its first sample, an input is taken to have had that sample's value."""

    held: Tensor  # (U,) whether an input keeps its value until the next sample
    delay: Tensor  # (U,) in the data's unit of time

    def describe(self, names: tuple[str, ...]) -> dict[str, Any]:
        """What was found, for the report."""
        held = [name for name, holds in zip(names, self.held, strict=True) if holds]
        found = {"held_inputs": held, "input_delays": self.delay.tolist() * bool(self.delay.any())}
        return {name: value for name, value in found.items() if value}

    def acting(self, times: Tensor, u: Tensor, at: Tensor) -> Tensor:
        """What acts at ``at`` ``(B, n)``, of inputs ``(B, m, U)`` recorded at ``times``."""
        delay = self.delay.to(times)[:, None]
        late, times = at[:, None] - delay, times[:, None].expand(-1, len(delay), -1)
        after = torch.searchsorted(times.contiguous(), late + SAME_TIME * delay, right=True)
        rows = [(after + shift).clamp(0, times.shape[2] - 1) for shift in (-1, 0)]
        first, last = (times.gather(2, each) for each in rows)
        share = ((late - first) / (last - first).where(last > first, 1)).clamp(0, 1)
        first, last = (u.mT.gather(2, each.to(u.device)) for each in rows)
        return first.lerp(last, share.to(u) * ~self.held[:, None].to(u.device)).mT

    def shifted(self, data: Trajectories) -> Trajectories:
        """The data with the inputs that act at each sample."""
        if data.u is None or not self.delay.any():
            return data
        owner, first, last = owners(data.offsets), data.offsets[:-1], data.offsets[1:] - 1
        room = data.t[last] - data.t[first] + 2 * self.delay.max().to(data.t)
        axis = data.t - data.t[first][owner] + (room.cumsum(0) - room)[owner]
        u = self.acting(axis[None], data.u[None], axis[None])[0]
        early = (data.t - data.t[first][owner])[:, None] < self.delay.to(data.t) * (1 - SAME_TIME)
        shifted = copy(data)
        shifted.u = torch.where(early, data.u[first][owner], u)
        return shifted

    def continued(self, history: Trajectories, times: Tensor, u: Tensor) -> Tensor:
        """What acts at ``times`` ``(n, k)``, where inputs ``(n, 1 or k, U)`` follow a history's."""
        back = torch.arange(-int(history.lengths.max()), 0, device=history.offsets.device)
        rows = (history.offsets[1:, None] + back).maximum(history.offsets[:-1, None])
        recorded = torch.cat([history.t[rows].to(times), times], 1)
        past = torch.as_tensor(history.u)[rows].to(u)
        return self.acting(recorded, torch.cat([past, u.expand(*times.shape, -1)], 1), times)

    def schedule(self, times: Tensor, u: Tensor, backward: bool = False) -> Schedule:
        """For inputs ``(B, m, U)`` at rising ``times``, negated if they ran ``backward``."""
        if backward:
            merged, u, given = self.schedule(-times.flip(1), u.flip(1))
            merged, u = with_jumps(merged, u, self.held)
            return Schedule(-merged.flip(1), u.flip(1), merged.shape[1] - 2 - 2 * given.flip(1))
        every = [times]
        for delay in self.delay[self.delay > 0].unique().tolist():
            late = (times + delay).minimum(times[:, -1:])
            near = times.gather(1, torch.searchsorted(times.contiguous(), late - SAME_TIME * delay))
            every.append(late[:, (near - late > SAME_TIME * delay).any(0)])
        merged, order = torch.cat(every, 1).sort(stable=True)
        return Schedule(merged, self.acting(times, u, merged), order.argsort()[:, : times.shape[1]])


def with_jumps(times: Tensor, u: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Each time twice, so that ramps between them keep the ``held`` inputs until they jump."""
    before = torch.where(held, torch.cat([u[:, :1], u[:, :-1]], 1), u)
    return times.repeat_interleave(2, 1), torch.stack([before, u], 2).flatten(1, 2)
