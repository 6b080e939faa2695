"""The linearisation at a zero of the field: its eigenvalues, their errors, and their kind."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from torchvf.analysis.derivatives import COARSE_STEP
from torchvf.analysis.errors import brief, standard_error, with_error
from torchvf.analysis.support import NEAR, PATCH, SURE, Support

SLOPE_NOISE = 0.015  # of the data's rate: the error that sets how wide a secant must be
NEUTRAL = (1e-4, 0.05)  # of the largest eigenvalue: a smaller part is always zero, a larger never


@dataclass(frozen=True)
class FixedPoint:
    """A state ``point`` ``(D,)`` at which the field is zero, with its standard error ``point_std``.

    ``eigenvalues`` ``(d,)`` are complex, largest real part first, one for each direction in which
    the data extend. ``eigenvalues_std`` is complex too: the errors of the real and of the
    imaginary parts. Errors are NaN for a field without a posterior.

    ``kind`` is "stable node", "unstable node", "stable spiral", "unstable spiral", "saddle",
    "centre" or "degenerate". A point that is not ``in_envelope`` lies in a hole of the data.
    """

    point: Tensor
    eigenvalues: Tensor
    kind: str
    point_std: Tensor
    eigenvalues_std: Tensor
    in_envelope: bool

    def __repr__(self) -> str:
        pairs = zip(self.eigenvalues.tolist(), self.eigenvalues_std.tolist(), strict=True)
        values = [
            with_error(value.real, std.real)
            + (f" at frequency {with_error(value.imag, std.imag)}" if value.imag else "")
            for value, std in pairs
            if value.imag >= 0
        ]
        return (
            f"<{self.kind} at {brief(self.point, self.point_std)}, eigenvalues {', '.join(values)}>"
        )


def describe(support: Support, z: Tensor) -> list[FixedPoint]:
    """The zeros ``z`` ``(B, r)``."""
    tangents, around = support.surface(z)[1], support.nearby(z, PATCH)
    noise = support.error(z + around.transpose(0, 1)).mean(0) / support.rank**0.5
    step, jacobians, narrower = _jacobians(support, z, noise)
    bases, duals, sizes = _modes(jacobians, tangents)
    inverse = newton_matrix(support, jacobians, tangents)
    moves, slopes = _drawn(support, z, inverse, step * bases)
    slopes = [narrower @ bases, jacobians @ bases, *(change / step for change in slopes)]
    matrices = duals[:, None] @ torch.stack(slopes, 1)
    # Without draws, the velocity's error across a patch stands in when a sign is judged.
    guesses = (noise / around.norm(dim=2).mean(1)).tolist()

    found, points, inside = [], support.state(z), support.covers(z).tolist()
    errors = standard_error([move @ support.decoder for move in moves], points)
    for i, size in enumerate(sizes):
        values, std = eigenvalues_with_errors(matrices[i, 1:, :size, :size])
        bias = eigenvalues_with_errors(matrices[i, [1, 0], :size, :size])[1]  # of a wide secant
        std = torch.complex(std.real.hypot(bias.real), std.imag.hypot(bias.imag))
        doubt = std if moves else torch.full_like(std, guesses[i] * (1 + 1j))
        kind = kind_of(values, doubt, support.rate)
        found.append(FixedPoint(points[i], values, kind, errors[i], std, inside[i]))
    return found


def kind_of(eigenvalues: Tensor, std: Tensor, rate: float) -> str:
    """The name for these eigenvalues. A small part counts as zero if it is within two errors of it.

    >>> pair = torch.tensor([-0.01 + 1j, -0.01 - 1j])
    >>> [kind_of(pair, torch.full_like(pair, std), 1.0) for std in (0.001, 0.01)]
    ['stable spiral', 'centre']
    """
    parts, size = torch.view_as_real(eigenvalues), max(float(eigenvalues.abs().max()), rate)
    counts = parts.abs() > (SURE * torch.view_as_real(std)).clamp(*(size * end for end in NEUTRAL))
    signs, turns = parts[:, 0].sign() * counts[:, 0], counts[:, 1]
    if signs.max() > 0 > signs.min():
        return "saddle"
    if not signs.all():
        return "centre" if turns[signs == 0].all() and signs.max() == 0 else "degenerate"
    return f"{'un' * int(signs[0] > 0)}stable {'spiral' if turns.any() else 'node'}"


def eigenvalues_with_errors(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of the first matrix, largest real part first, and how the others' differ."""
    values, *others = np.linalg.eigvals(matrices.nan_to_num().cpu().numpy()).astype(complex)
    values = values[np.lexsort((-values.imag, -values.real))]
    matched = (row[linear_sum_assignment(abs(values[:, None] - row) ** 2)[1]] for row in others)
    deviations = [torch.view_as_real(torch.from_numpy(row - values)) for row in matched]
    std = torch.view_as_complex(standard_error(deviations, matrices.new_zeros(len(values), 2)))
    return torch.from_numpy(values).to(matrices.device), std


def tethered(support: Support, slopes: Tensor, tangents: Tensor) -> Tensor:
    """``slopes`` ``(B, r, k)`` and, below them, a spring that ties moves to the surface.

    A slope off the surface that is gentler than the data's rate is likely to be the fit's own, and
    a Newton step must not follow it. Where all slopes are steeper, there is no spring.
    """
    slopes, rank = slopes.nan_to_num(), support.rank
    stiffness = (support.rate - torch.linalg.svdvals(slopes[..., :rank])[:, -1:, None]).clamp(min=0)
    spring = stiffness * (torch.eye(rank).to(slopes) - tangents @ tangents.mT)
    return torch.cat([slopes, torch.nn.functional.pad(spring, (0, slopes.shape[2] - rank))], 1)


def newton_matrix(support: Support, jacobians: Tensor, tangents: Tensor) -> Tensor:
    """``(B, r, r)``: from a velocity to the move that makes it."""
    return torch.linalg.pinv(tethered(support, jacobians, tangents), rtol=1e-9)[..., : support.rank]


def limited(support: Support, moves: Tensor) -> Tensor:
    """Moves ``(..., r)`` that stay where a linearisation holds."""
    return moves * (NEAR * support.spread / moves.norm(dim=-1, keepdim=True)).clamp(max=1)


def _drawn(
    support: Support, z: Tensor, inverse: Tensor, spans: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """How each draw moves the zeros, and its change of velocity there over ``spans`` ``(B, r, k)``.

    Both are to first order, so that a draw is read only once.
    """
    if not (draws := support.draws()):
        return [], []
    spans = spans.permute(2, 0, 1)
    probes = z + torch.cat([0 * z[None], spans, -spans])
    changes = torch.stack([draw.velocity(probes) for draw in draws]) - support.velocity(probes)
    moves = -(inverse @ changes[:, 0, ..., None])[..., 0]
    velocities = changes + support.velocity(probes + limited(support, moves)[:, None])
    ahead, behind = velocities[:, 1:].chunk(2, 1)
    return list(moves), list((ahead - behind).permute(0, 2, 3, 1) / 2)


def _jacobians(support: Support, z: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Steps ``(B, 1, 1)``, the secants over them, and those over half of them.

    The step is fine if the field is smooth, and else spans its wiggles.
    """
    step = (noise / support.rate / SLOPE_NOISE).clamp(support.step, COARSE_STEP)[:, None, None]
    fine, half, wide = (support.slopes(z, step=width) for width in (None, step / 2, step))
    # Curvature moves a secant with the square of its width, and noise does not.
    unexplained, change = (
        torch.linalg.matrix_norm(part, keepdim=True)
        for part in (half - fine - (wide - fine) / 4, wide - fine)
    )
    is_rough = unexplained > change / 10
    return (
        step.where(is_rough, support.step),
        wide.where(is_rough, fine),
        half.where(is_rough, fine),
    )


def _modes(jacobians: Tensor, tangents: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Bases ``(B, r, k)`` of the eigenvectors that lie along the surface, their duals, and counts.

    A complex pair is never split, so there may be one more than there are tangents. Projecting
    on the tangents instead would mix in the slope off the surface, wherever they tilt.
    """
    count, rank, d = tangents.shape
    if d == rank:
        return tangents, tangents, [d] * count
    bases, duals = np.zeros((count, rank, d + 1)), np.zeros((count, d + 1, rank))
    sizes = []
    for i, (jacobian, plane) in enumerate(
        zip(jacobians.cpu(), tangents.cpu().numpy(), strict=True)
    ):
        values, left, right = scipy.linalg.eig(jacobian.numpy(), left=True)
        overlaps = (left.conj() * right).sum(0)
        shares = ((plane.T @ left.conj()) * (plane.T @ right)).sum(0) / (overlaps + 1e-300)
        best = values[np.argsort(abs(shares - 1))[:d]]
        chosen = np.isin(values, np.r_[best, best.conj()]).nonzero()[0][: d + 1]
        # The real and imaginary parts of a pair's vectors span its plane.
        left, right = ((side.real + side.imag)[:, chosen] for side in (left, right))
        sizes.append(len(chosen))
        bases[i, :, : sizes[-1]] = basis = np.linalg.qr(right)[0]
        duals[i, : sizes[-1]] = np.linalg.pinv(left.T @ basis) @ left.T
    return tangents.new_tensor(bases), tangents.new_tensor(duals), sizes
