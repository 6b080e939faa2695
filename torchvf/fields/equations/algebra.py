"""Formulas as SymPy expressions and LaTeX. This is the one module that loads SymPy."""

import re
from collections.abc import Mapping
from math import pi
from typing import Any

import sympy
from sympy.core.alphabets import greeks

from torchvf.model.formula import ARITHMETIC, FUNCTIONS, Formula, Step, parse

MAX_WHOLE = 1000  # whole numbers up to this stay exact, as in x**2 and 1 + x
OPERATIONS: dict[str, Any] = {name: getattr(sympy, name, None) for name in FUNCTIONS} | ARITHMETIC
OPERATIONS |= {"abs": sympy.Abs, "min": sympy.Min, "max": sympy.Max}
OPERATIONS |= {"switch": lambda x, _: sympy.sign(x)}
OPERATIONS |= {"positive": lambda x: x, "sigmoid": lambda x: 1 / (1 + sympy.exp(-x))}
ESCAPES = {c: rf"\{c}" for c in "#$%&_{}"} | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}


def expression(text: str, values: Mapping[str, Any] | None = None) -> Any:
    """A formula with a symbol for each name that has none of these ``values``."""
    formula = parse(text)
    symbols = {name: (values or {}).get(name, sympy.Symbol(name)) for name in formula.names}
    steps = tuple(
        Step(step.operation, _number(step.operand)) if step.operation == "number" else step
        for step in formula.steps
    )
    return Formula(text, steps)(symbols, OPERATIONS | {"^": _power})


def unknown(column: str, variables: list[str]) -> Any:
    """An undefined function, for a column that has no equation."""
    return sympy.Function(f"f_{column}")(*map(sympy.Symbol, variables))


def latex(text: str) -> str:
    value = expression(text)
    value = value.xreplace({number: sympy.Float(number, 4) for number in value.atoms(sympy.Float)})
    names = {symbol: latex_name(symbol.name) for symbol in value.free_symbols}
    return sympy.latex(value, symbol_names=names)


def latex_name(name: str) -> str:
    """Letters, Greek names and their indices as mathematics; any other name as text."""
    parts = re.fullmatch(r"([A-Za-z]+)_?([0-9]*|(?<=_)[A-Za-z0-9]+)", name)
    if not parts:
        return rf"\text{{{''.join(ESCAPES.get(c, c) for c in name)}}}"
    stem, index = parts.groups()
    if stem.lower() in greeks:
        stem = sympy.latex(sympy.Symbol(stem))
    elif len(stem) > 1:
        stem = rf"\mathrm{{{stem}}}"
    return f"{stem}_{{{index}}}" if index else stem


def _number(value: float) -> Any:
    if value == pi:
        return sympy.pi
    is_whole = value.is_integer() and abs(value) <= MAX_WHOLE
    return sympy.Integer(value) if is_whole else sympy.Float(value)


def _power(base: Any, exponent: Any) -> Any:
    """Exact, unless that makes whole numbers grow without bound."""
    is_large = any(abs(n.p) * n.q > MAX_WHOLE for n in base.atoms(sympy.Rational))
    return (base.evalf() if is_large else base) ** exponent
