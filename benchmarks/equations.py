"""Equations of the textbook systems: rollouts, exact terms against PySINDy, and coverage."""

import argparse
import warnings
from itertools import combinations_with_replacement, product
from statistics import geometric_mean

import numpy as np
import sympy
from measure import table
from textbook import DEVELOPMENT, SYSTEMS, UNSEEN, System

import torchvf

COVERAGE_CASES = ("logistic", "pendulum")

Terms = dict[tuple[int, sympy.Expr], float]  # coefficients, by column and by `skeleton`


def skeleton(term: sympy.Expr) -> sympy.Expr:
    """A term without its fitted constants: ``x**2/(1.7 + x**2)`` is ``x**2/(1 + x**2)``."""
    if term.is_Pow and term.exp.is_number:
        return skeleton(term.base) ** sympy.Rational(round(2 * term.exp), 2)
    if term.is_Float:
        return sympy.sign(term)
    return term.func(*map(skeleton, term.args)) if term.args else term


def terms_of(expressions: list[sympy.Expr]) -> Terms:
    found: Terms = {}
    for column, expression in enumerate(expressions):
        for summand in sympy.Add.make_args(expression):
            coefficient, term = summand.as_coeff_Mul()
            key = column, skeleton(term)
            found[key] = found.get(key, 0.0) + float(coefficient)
    return found


def coefficient_error(found: Terms, true: Terms) -> float:
    squares = sum((found.get(key, 0) - true.get(key, 0)) ** 2 for key in {*found, *true})
    return (squares / sum(value**2 for value in true.values())) ** 0.5


def fit(system: System, y: np.ndarray, t: np.ndarray) -> torchvf.SmoothField:
    return torchvf.SmoothField().fit(torchvf.Trajectories(y, t, names=system.names))


def r_squared(field: torchvf.Field, system: System, start: list[float], t: np.ndarray) -> float:
    true = system.solve(start, t)
    with warnings.catch_warnings(action="ignore"):
        path = field.rollout(np.array(start, dtype=float), t).numpy()
    share = ((path - true) ** 2).mean(0).sum() / true.var(0).sum()
    return float(np.nan_to_num(1 - share, nan=-np.inf))


def rollouts(system: System, seed: int) -> dict:
    y, t = system.one(seed)
    field = fit(system, y, t)
    starts = {"same start": system.start, "other start": system.other_start}
    return {name: r_squared(field, system, start, t) > 0.9 for name, start in starts.items()}


def weak_sindy(system: System, y: np.ndarray, t: np.ndarray) -> list[Terms]:
    """PySINDy's weak form in each setting. Its library has the true terms, constants and all."""
    import pysindy

    symbols = sympy.symbols(system.names)
    summands = (part for each in system.expressions for part in sympy.Add.make_args(each))
    true = [summand.as_coeff_Mul()[1] for summand in summands]
    powers = [sympy.total_degree(term, *symbols) for term in true if term.is_polynomial(*symbols)]
    monomials = (
        sympy.Mul(*factors)
        for degree in range(max([2, *powers]) + 1)
        for factors in combinations_with_replacement(symbols, degree)
    )
    terms = list(dict.fromkeys([*monomials, *true]))

    def function(term: sympy.Expr):
        values = sympy.lambdify(symbols, term)
        return with_arguments(lambda *x: np.nan_to_num(values(*x) + 0 * x[0]), len(symbols))

    found = []
    for reach in (8, 20, 50):  # in samples, to each side
        np.random.seed(0)  # noqa: NPY002  PySINDy places its test functions with the global state
        library = pysindy.WeakPDELibrary(
            pysindy.CustomLibrary([function(term) for term in terms]),
            spatiotemporal_grid=t,
            H_xt=reach * (t[1] - t[0]),
            K=round(4 * len(t) / reach),
        )
        design = np.concatenate(library.fit(y[0]).transform(list(y)))
        targets = np.concatenate([library.convert_u_dot_integral(run) for run in y])
        settings = product((False, True), np.geomspace(1e-3, 1, 19))
        for is_scaled, threshold in settings:
            sizes = np.linalg.norm(targets, axis=0) if is_scaled else 1.0
            solver = pysindy.STLSQ(threshold, alpha=1e-9, normalize_columns=is_scaled)
            weights = (solver.fit(design, targets / sizes).coef_.T * sizes).T
            found.append({(k, skeleton(terms[i])): weights[k, i] for k, i in np.argwhere(weights)})
    return found


def with_arguments(function, count: int):
    """The function with this many named arguments, which is how PySINDy counts them."""
    return [
        lambda x: function(x),
        lambda x, y: function(x, y),
        lambda x, y, z: function(x, y, z),
        lambda x, y, z, w: function(x, y, z, w),
    ][count - 1]


def exact_terms(system: System, seed: int) -> dict:
    (y, t), true = system.ten(seed), terms_of(system.expressions)
    ours = terms_of(fit(system, y, t).equations().expressions)
    with warnings.catch_warnings(action="ignore"):
        theirs = weak_sindy(system, y, t)
    row = {
        "exact": ours.keys() == true.keys(),
        "PySINDy exact": any(f.keys() == true.keys() for f in theirs),
    }
    if not system.is_polynomial:  # the peer is given their constants, so the errors do not compare
        return row
    errors = [coefficient_error(found, true) for found in theirs]
    return row | {"error": coefficient_error(ours, true), "PySINDy error": min(errors)}


def covered(system: System, seed: int, design: str) -> list[bool]:
    """Whether each true coefficient is in its 95% interval. That of a missed term is not."""
    table = fit(system, *getattr(system, design)(seed)).equations().table
    found = {
        (system.names.index(row.column), skeleton(sympy.sympify(row.term))): row
        for row in table.itertuples()
    }
    return [
        key in found and abs(found[key].coefficient - value) < 1.96 * found[key].std
        for key, value in terms_of(system.expressions).items()
    ]


def shares(rows: list[dict]) -> dict:
    """The share of each column of booleans that is true, and the geometric mean of the others."""
    columns = {name: [row[name] for row in rows if name in row] for row in rows for name in row}
    return {
        name: f"{np.mean(values):.0%}" if isinstance(values[0], bool) else geometric_mean(values)
        for name, values in columns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("rollouts", "terms", "coverage"))
    parser.add_argument("--cases", nargs="+", choices=list(SYSTEMS))
    parser.add_argument("--seeds", type=int, help="how many: by default 1, and 100 for coverage")
    arguments = parser.parse_args()
    if arguments.measure == "coverage":
        rows = []
        for name, design in product(arguments.cases or COVERAGE_CASES, ("one", "ten")):
            hits = [covered(SYSTEMS[name], seed, design) for seed in range(arguments.seeds or 100)]
            each = " ".join(f"{share:.0%}" for share in np.mean(hits, 0))
            rows.append({"case": name, "runs": design, "all": f"{np.mean(hits):.1%}", "each": each})
        table("Coverage of 95% intervals", rows)
        return
    measure = rollouts if arguments.measure == "rollouts" else exact_terms
    seeds, names = range(arguments.seeds or 1), arguments.cases or list(SYSTEMS)
    results = {name: [measure(SYSTEMS[name], seed) for seed in seeds] for name in names}
    groups = {name: [name] for name in names} | {
        "development": DEVELOPMENT,
        "unseen": UNSEEN,
        "polynomial": [name for name in names if SYSTEMS[name].is_polynomial],
        "others": [name for name in names if not SYSTEMS[name].is_polynomial],
        "all": names,
    }
    pooled = {
        key: [row for n in group for row in results.get(n, [])] for key, group in groups.items()
    }
    table(arguments.measure, [{"case": key} | shares(rows) for key, rows in pooled.items() if rows])


if __name__ == "__main__":
    main()
