"""Gaussian posteriors of coefficients ``(T, K)``, each stored as a square root."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from torchvf.model.fitted import Fitted

WAVES = 8  # in one smooth random function: enough for values that are nearly normal


def normal(shape: Sequence[int], generator: Generator, like: Tensor) -> Tensor:
    """Unit noise that is the same on every device, and under any default dtype."""
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float64).to(like)


def smooth_noise(places: Tensor, count: int, width: int, generator: Generator) -> Tensor:
    """``(count, A, width)``: random functions of unit size, that change over unit distances."""
    waves = normal((count, places.shape[1], WAVES), generator, places)
    phases = places @ waves
    basis = torch.cat([phases.cos(), phases.sin()], 2) / WAVES**0.5
    return basis @ normal((count, 2 * WAVES, width), generator, places)


class Posterior(Fitted):
    """How far a term's coefficients may be from their fitted values."""

    def variance(self, basis: Tensor) -> Tensor:
        """The variance ``(B, K)`` of ``basis @ coefficients``."""
        raise NotImplementedError

    def draw(self, coefficients: Tensor, count: int, generator: Generator) -> Tensor:
        """``(count, T, K)``: coefficients around the fitted ones."""
        raise NotImplementedError


class SparsePosterior(Posterior, tag="sparse-posterior"):
    """For equations of a few terms each. Outputs err together if they were fitted together."""

    rows: Tensor  # (K, p) the terms of each output, padded with any
    roots: Tensor  # (K, p, R) from unit noise to their errors; zero in the padding
    is_joint: bool  # whether all outputs read the same noise

    @classmethod
    def of(cls, used: Tensor, covariances: Sequence[Tensor]) -> "SparsePosterior":
        """From the covariance of each output's ``used`` ``(T, K)`` entries, or of all of them.

        A covariance of all is in the order of ``coefficients[used]``.
        """
        roots, counts = [square_root(covariance) for covariance in covariances], used.sum(0)
        if is_joint := len(roots) == 1:
            outputs = used.nonzero()[:, 1]
            roots = [roots[0][outputs == k] for k in range(used.shape[1])]
        most, rank = int(counts.max()), max(root.shape[1] for root in roots)
        roots = [pad(root, (0, rank - root.shape[1], 0, most - len(root))) for root in roots]
        rows = used.T.int().argsort(dim=1, descending=True, stable=True)[:, :most]
        return cls(rows=rows, roots=torch.stack(roots), is_joint=is_joint)

    def variance(self, basis: Tensor) -> Tensor:
        return (basis.T[self.rows].mT @ self.roots).square().sum(2).T

    def draw(self, coefficients: Tensor, count: int, generator: Generator) -> Tensor:
        outputs, _, rank = self.roots.shape
        noise = normal((count, 1 if self.is_joint else outputs, rank), generator, self.roots)
        errors = (self.roots @ noise.permute(1, 2, 0)).permute(2, 1, 0)
        return coefficients.expand(count, -1, -1).scatter_add(
            1, self.rows.T.expand_as(errors), errors
        )


class RidgePosterior(Posterior, tag="ridge-posterior"):
    """For outputs that share one design: independent errors along modes common to them."""

    modes: Tensor  # (T, R)
    sizes: Tensor  # (R, K) standard deviations
    outputs: Tensor  # (K, K) from the regression's targets to the outputs

    def variance(self, basis: Tensor) -> Tensor:
        return (basis @ self.modes).square() @ self.sizes.square() @ self.outputs.square()

    def draw(self, coefficients: Tensor, count: int, generator: Generator) -> Tensor:
        amounts = self.sizes * normal((count, *self.sizes.shape), generator, self.sizes)
        return coefficients + self.modes @ (amounts @ self.outputs)


class LocalErrors(Fitted, tag="local-errors"):
    """For local averages: the standard error at some places, and how far errors are alike."""

    errors: Tensor  # (A, K), or (1, K) if the same everywhere
    length: Tensor  # ()
    outputs: Tensor  # (K, q) from working coordinates to those that the model keeps its values in

    def draw(self, places: Tensor, count: int, generator: Generator) -> Tensor:
        """``(count, A, q)``: errors at the ``places`` ``(A, r)``."""
        noise = smooth_noise(places / self.length, count, self.errors.shape[1], generator)
        return (self.errors * noise) @ self.outputs


def square_root(covariance: Tensor) -> Tensor:
    """``R`` with ``R Rᵀ = covariance``, which may be singular and badly scaled."""
    sizes = covariance.diagonal().clamp(min=1e-300).sqrt()
    values, axes = torch.linalg.eigh((covariance / sizes / sizes[:, None]).nan_to_num(0, 0, 0))
    return sizes.nan_to_num()[:, None] * axes * values.clamp(min=0).sqrt()
