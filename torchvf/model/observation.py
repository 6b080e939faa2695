"""How the sensors of a field with hidden variables read its state."""

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.model.fitted import Fitted


class Observation(Fitted, tag="observation"):
    """A reading is its column of the state, plus what the inputs add at once, within limits.

    All is in the user's units, for the ``M`` measured columns.
    """

    limits: Tensor  # (2, M) at which a sensor saturates, or infinities
    feedthrough: Tensor  # (U, M) gains on the inputs' departure from their `centre`
    centre: Tensor  # (U,)
    miss: Tensor  # (D,) RMS error of held-out free runs beyond the noise; empty unless so fitted
    memory: float  # the time in which a run builds up that error

    def readings(self, x: Tensor, u: Tensor | None) -> Tensor:
        """States ``(..., D)`` with their measured columns as the sensors would read them."""
        read, rest = x.tensor_split([self.limits.shape[1]], -1)
        return torch.cat([(read + self._added(u).to(x)).clamp(*self.limits.to(x)), rest], -1)

    def states(self, data: Trajectories) -> Trajectories:
        """The data as `unread` gives them."""
        return data.with_values(self.unread(data.y, data.u))

    def unread(self, y: Tensor, u: Tensor | None) -> Tensor:
        """Readings as those of the state alone; a saturated one counts as missing."""
        read, rest = y.tensor_split([self.limits.shape[1]], -1)
        low, high = self.limits.to(read)
        read = read.where((read > low) & (read < high), torch.nan) - self._added(u).to(read)
        return torch.cat([read, rest], -1)

    def lasting_variance(self, elapsed: Tensor) -> Tensor:
        """``(..., D)``, after the times ``(..., 1)``. The inputs keep such errors from growing."""
        return self.miss.to(elapsed) ** 2 * -torch.expm1(-2 * elapsed / self.memory)

    def _added(self, u: Tensor | None) -> Tensor:
        return (
            self.centre.sum() if u is None else (u.to(self.centre) - self.centre) @ self.feedthrough
        )
