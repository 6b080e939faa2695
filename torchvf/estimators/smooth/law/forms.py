"""The terms that laws are made of, in the user's own coordinates. Column ``i`` is named ``xi``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations, combinations_with_replacement, groupby
from math import comb, log, pi

import numpy as np
import torch
from torch import Tensor

from torchvf.data.layout import Layout, listed
from torchvf.model.formula import parse, renamed
from torchvf.model.written import turned

TERM, CONSTANT = 9.0, 6.0  # prices: by chance a term gains 9 once in 400, and a constant 6 in 70
RARITY = 3.0  # most terms of most laws are monomials
MAX_MONOMIALS = 91  # the degree is the highest that stays within this, up to 5
MAX_MODULATED = 4  # with more variables, a function of one is not also multiplied by another
MIN_SWING = 0.5  # radians: over less, a sine is a line
FRICTION_WIDTH = 0.005  # of a speed's range: dry friction turns round within it, so solvers can
MAX_USER_TERMS = 100
USER_STARTS = 128  # values tried for the constants of a user's term

parsed = lru_cache(4096)(parse)


@dataclass(frozen=True, eq=False)
class Form:
    """``factor * shape``. The shape may have constants, which start from a row of ``grid``."""

    factor: str
    shape: str = "1"
    rivals: float = 1.0  # how many forms are as plausible: its prior probability is the inverse
    names: tuple[str, ...] = ()
    grid: tuple[tuple[float, ...], ...] = ((),)

    @property
    def text(self) -> str:
        if "1" in (self.factor, self.shape):
            return self.shape if self.factor == "1" else self.factor
        return self.factor + (self.shape[1:] if self.shape[:2] == "1/" else f"*{self.shape}")

    @cached_property
    def penalty(self) -> float:
        """What it must gain, in twice the log likelihood."""
        return TERM + CONSTANT * len(self.names) + 2 * log(self.rivals)

    @property
    def order(self) -> tuple[bool, float, str]:
        """Its place in a written equation: the monomials come first, by degree."""
        return (False, self.rivals, self.factor) if self.shape == "1" else (True, 0, "")

    def shapes(self, columns: Mapping[str, Tensor], grid: Sequence[Sequence[float]]) -> Tensor:
        """``(..., G)`` at ``columns`` ``(..., 1)``, for each row of constants."""
        like = columns["x0"]
        constants = dict(zip(self.names, like.new_tensor(grid).T, strict=True))
        return torch.as_tensor(parsed(self.shape)({**columns, **constants})).to(like)

    def factors(self, columns: Mapping[str, Tensor]) -> Tensor | float:
        return parsed(self.factor)(columns)


def all_forms(values: Tensor, periods: Mapping[int, float]) -> list[Form]:
    """The forms for data ``values`` ``(N, V)``: the monomials first, the lowest first.

    A column with a period enters only through sines and cosines.
    """
    width, plain = values.shape[1], [i for i in range(values.shape[1]) if i not in periods]
    degree = next((d for d in (5, 4, 3, 2) if comb(len(plain) + d, d) <= MAX_MONOMIALS), 1)
    forms = [
        Form(_monomial(term), rivals=comb(width + len(term), width) * 2 ** max(len(term) - 3, 0))
        for d in range(degree + 1)
        for term in combinations_with_replacement(plain, d)
    ]
    lows, highs = (ends.tolist() for ends in values.aminmax(dim=0))
    shapes = [shape for i in plain for shape in _curves(f"x{i}", lows[i], highs[i])]
    angles = {i: turned(f"x{i}", 2 * pi / period) for i, period in periods.items()}
    angles |= {i: f"x{i}" for i in plain if highs[i] - lows[i] > MIN_SWING}
    shapes += _waves(angles, periods)
    factors = [f"x{i}" for i in plain] if width <= MAX_MODULATED else []
    for shape, rarity, takes_factor, grid in shapes:
        rows = tuple(zip(*(np.ravel(a).tolist() for a in np.meshgrid(*grid.values())), strict=True))
        for factor in ["1", *factors * takes_factor]:
            rivals = RARITY * rarity * (width + 1) ** (1 + (factor != "1"))
            forms.append(Form(factor, shape, rivals, tuple(grid), rows or ((),)))
    return forms


Shape = tuple[str, float, bool, dict[str, np.ndarray]]  # text, rarity, takes a factor, constants


def _curves(x: str, low: float, high: float) -> Iterator[Shape]:
    """Functions of one column with this range."""
    size, span = max(-low, high), max(high - low, 1e-100)
    if size < 1e-100:
        return
    halves = {"K": size * np.geomspace(0.02, 2, 10)}
    rates = np.geomspace(0.7, 12, 6) / span
    if rates[-1] * size < 200:  # beyond it an exponential overflows
        yield f"exp(k*{x})", 3, True, {"k": np.concatenate([-rates[::-1], rates])}
    yield f"{x}^2/(K^2 + {x}^2)", 4, True, halves
    yield f"1/(1 + ({x}/K)^2)", 4, True, halves
    yield f"sin(k*{x})", 8, False, {"k": np.geomspace(1.5, 15, 8) / span}
    if low > 0:
        yield f"log({x})", 4, True, {}
        yield f"1/{x}", 6, True, {}
    if low < -0.05 * span and high > 0.05 * span:
        yield f"{x}*abs({x})", 2, False, {}
        yield f"switch({x}, {FRICTION_WIDTH * span:.3g})", 3, False, {}
        yield f"abs({x})", 8, False, {}
        yield f"tanh(k*{x})", 4, False, {"k": np.geomspace(0.7, 12, 7) / size}
    elif high > 0:
        p, halves = f"positive({x})", {"K": size * np.geomspace(0.08, 1.2, 8)}
        yield f"{x}/(K + {p})", 2, True, {"K": size * np.geomspace(0.01, 3, 10)}
        yield f"1/(1 + {p}/K)", 4, True, {"K": size * np.geomspace(0.01, 3, 10)}
        yield f"sqrt({x})", 6, False, {}
        yield f"{x}^n", 8, False, {"n": np.array([0.25, 0.4, 0.7, 1.3, 1.6, 2.4, 3.5])}
        for n, grid in (("3", halves), ("4", halves), ("n", halves | {"n": np.array([1.5, 7])})):
            yield f"{p}^{n}/(K^{n} + {p}^{n})", 6, False, grid
            yield f"1/(1 + ({p}/K)^{n})", 6, False, grid


def _waves(angles: Mapping[int, str], periods: Mapping[int, float]) -> Iterator[Shape]:
    """Sines and cosines of what are angles, or may be, and of their differences."""
    for function in ("sin", "cos"):
        for i, angle in angles.items():
            rarity = 1 / RARITY if i in periods else 2 if function == "sin" else 4
            yield f"{function}({angle})", rarity, True, {}
            yield f"{function}(2*{angle})", 4 * rarity, False, {}
        for i, j in combinations(sorted(angles), 2):
            rarity = 1 if i in periods and j in periods else 4
            yield f"{function}({angles[i]} - {angles[j]})", rarity, False, {}


def checked_terms(terms: Sequence[str]) -> list[str]:
    """The user's terms, if all are formulas."""
    if not isinstance(terms, Iterable) or isinstance(terms, Mapping):
        raise TypeError(f"terms must be a list of formulas, like ['x/(K + x)']; got {terms!r:.60}")
    checked = [parse(text).text for text in ([terms] if isinstance(terms, str) else terms)]
    if len(checked) > MAX_USER_TERMS:
        raise ValueError(f"terms may hold {MAX_USER_TERMS} formulas, got {len(checked):,}")
    return checked


def user_forms(terms: Sequence[str], layout: Layout, values: Tensor) -> list[Form]:
    """The user's own terms. A name that is no column is a constant, of a size that is not known."""
    columns = {name: f"x{i}" for i, name in enumerate((*layout.names, *layout.input_names))}
    forms = []
    for formula in map(parse, terms):
        names = [name for name in formula.names if name not in columns]
        if len(names) == len(formula.names) > 0:
            raise ValueError(
                f"the term {formula.text!r} names no column; the columns are {listed(columns)}"
            )
        own = {name: f"c_{name.encode().hex()}" for name in names}
        used = [int(columns[name][1:]) for name in formula.names if name in columns]
        grid = _starts(len(names), values[:, used].abs().amax(0).tolist())
        forms.append(Form("1", renamed(formula.text, columns | own), 1, tuple(own.values()), grid))
    return forms


def shown_name(name: str) -> str:
    """The name of a form's constant as the user knows it."""
    return bytes.fromhex(name[2:]).decode() if name.startswith("c_") else name


def _starts(count: int, sizes: list[float]) -> tuple[tuple[float, ...], ...]:
    """Constants near one, near a column's size and near its inverse, of either sign."""
    if not count:
        return ((),)
    scales = [1.0, *(size**power for size in sizes if size for power in (-1, 1))]
    if count == 1:
        values = np.geomspace(min(scales) / 30, 30 * max(scales), USER_STARTS // 3)
        return tuple((value,) for value in (*values, *-values))
    rng, shape = np.random.default_rng(0), (USER_STARTS * count, count)
    values = rng.choice(scales, shape) * np.exp(rng.normal(0, 1.5, shape))
    return tuple(map(tuple, (values * rng.choice([1, 1, 1, -1], shape)).tolist()))


def _monomial(term: Sequence[int]) -> str:
    powers = ((i, len(list(copies))) for i, copies in groupby(term))
    return "*".join(f"x{i}" + f"^{power}" * (power > 1) for i, power in powers) or "1"
