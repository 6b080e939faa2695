"""Equation text, parsed against a fixed list of operations. It is never run as code."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

MAX_LENGTH = 4000  # characters: a page, and far more than any published right-hand side
MAX_DEPTH = 32  # of brackets, signs and powers; far below Python's limit on recursion
TINY = 1e-30  # read in place of less by roots and logarithms; its inverse fits in float32

NAME = r"[^\W\d]\w*(?:\[-?\d+\])?"  # x, θ_1, and the delayed column x[-1]
TOKEN = re.compile(
    rf"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME})"
    r"|`(?P<quoted>(?:[^`]|``)+)`|(?P<sign>\*\*|\S))"
)


def _power(base: Any, exponent: Any) -> Tensor:
    if isinstance(base, float):
        return (exponent * math.log(max(base, TINY))).exp()
    is_whole = isinstance(exponent, float) and exponent.is_integer()
    return (base if is_whole else base.clamp(min=TINY)) ** exponent


def _extreme(side: str) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: a.clamp(**{side: b}) if isinstance(a, Tensor) else b.clamp(**{side: a})


# Noise takes a state a little beyond the domain of a root or a logarithm, so those are clamped.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "exp", "abs", "sign")
    },
    "log": lambda x: x.clamp(min=TINY).log(),
    "sqrt": lambda x: x.clamp(min=TINY).sqrt(),
    "sigmoid": torch.sigmoid,
    "positive": lambda x: x.clamp(min=0),  # what cannot be negative; it is written as itself
    "switch": lambda x, width: (x / width).tanh(),  # a sign that solvers can cross; written as one
    "min": _extreme("max"),
    "max": _extreme("min"),
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
}
OPERATIONS = FUNCTIONS | ARITHMETIC | {"^": _power}
BINARY = ("+", "-", "*", "/", "^", "min", "max", "switch")
SYNONYMS = {"**": "^", "−": "-", "·": "*", "×": "*", "ln": "log", "arctan": "atan"}
SYNONYMS |= {"Abs": "abs", "Min": "min", "Max": "max"}  # as SymPy prints them


class Step(NamedTuple):
    """Push a ``number`` or the value of a ``name``, or apply an operation to the stack's top."""

    operation: str
    operand: Any = None


class Formula(NamedTuple):
    """A parsed expression. Call it with a tensor for each of its `names`; they broadcast.

    >>> formula = parse("v * x^2 / (K^2 + x^2)")
    >>> formula.names
    ('v', 'x', 'K')
    >>> formula({"v": torch.tensor(3.0), "K": torch.tensor(1.0), "x": torch.tensor([0.0, 1.0])})
    tensor([0.0000, 1.5000])
    """

    text: str
    steps: tuple[Step, ...]  # in postfix order

    @property
    def names(self) -> tuple[str, ...]:
        """Its variables and parameters, in the order in which they first appear."""
        return tuple(dict.fromkeys(s.operand for s in self.steps if s.operation == "name"))

    def __call__(
        self, values: Mapping[str, Any], operations: Mapping[str, Callable[..., Any]] = OPERATIONS
    ) -> Any:
        """Its value, which is a float if it has no names. Other ``operations`` give other types."""
        stack: list[Any] = []
        for operation, operand in self.steps:
            if operation == "name":
                stack.append(values[operand])
            elif operation == "number":
                stack.append(operand)
            elif operation in BINARY:
                right = stack.pop()
                stack.append(operations[operation](stack.pop(), right))
            else:
                stack.append(operations[operation](stack.pop()))
        return stack[0]


def parse(text: str) -> Formula:
    """Numbers, ``pi``, names, ``+ - * / ^ **``, brackets and the `FUNCTIONS`.

    A name with other characters goes in backticks, as `quoted` writes it.
    """
    if not isinstance(text, str):
        raise TypeError(f"expected a formula as text, like 'a*sin(x)', got {text!r:.60}")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a formula may have {MAX_LENGTH:,} characters, but one has {len(text):,}")
    parser = _Parser(text)
    parser.sum(0)
    parser.expect("")
    return Formula(text, tuple(parser.steps))


def quoted(name: str) -> str:
    """A column's name as it stands in a formula."""
    is_plain = re.fullmatch(NAME, name) and name != "pi"
    return name if is_plain else f"`{name.replace('`', '``')}`"


def renamed(text: str, names: Mapping[str, str]) -> str:
    """A formula with other text in place of some of its names."""

    def replace(token: re.Match[str]) -> str:
        name = token["name"] or (token["quoted"] or "").replace("``", "`")
        is_call = token["name"] and text[token.end() :].lstrip().startswith("(")
        if name not in names or is_call or token["name"] == "pi":
            return token[0]
        return token[0].removesuffix(token[0].lstrip()) + names[name]

    return TOKEN.sub(replace, text)


class _Parser:
    """Recursive descent, with Python's precedence."""

    def __init__(self, text: str) -> None:
        self.text, self.place = text, 0
        self.steps: list[Step] = []
        self.tokens = [(str(m.lastgroup), m[str(m.lastgroup)]) for m in TOKEN.finditer(text)]
        self.tokens.append(("sign", ""))

    def sum(self, depth: int) -> None:
        self.product(depth)
        while sign := self.take("+", "-"):
            self.product(depth)
            self.apply(sign)

    def product(self, depth: int) -> None:
        self.factor(depth)
        while sign := self.take("*", "/"):
            self.factor(depth)
            self.apply(sign)

    def factor(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"it is nested more than {MAX_DEPTH} deep")
        if sign := self.take("+", "-"):
            self.factor(depth + 1)
            if sign == "-":
                self.apply("neg")
            return
        self.atom(depth)
        if self.take("^"):
            self.factor(depth + 1)
            self.apply("^")

    def atom(self, depth: int) -> None:
        if self.take("("):
            self.sum(depth + 1)
            self.expect(")")
            return
        kind, word = self.tokens[self.place]
        if kind == "sign":
            self.unexpected("a number, a name or '('")
        self.place += 1
        if kind == "name" and self.take("("):
            self.call(SYNONYMS.get(word, word), depth + 1)
        elif kind == "number" or (kind, word) == ("name", "pi"):
            self.push(float(word) if kind == "number" else math.pi)
        else:
            self.steps.append(Step("name", word.replace("``", "`")))

    def call(self, function: str, depth: int) -> None:
        if function not in FUNCTIONS:
            close = get_close_matches(function.lower(), FUNCTIONS, 1)
            guess = close[0] if close else f"{function}*"
            known = ", ".join(FUNCTIONS)
            self.fail(f"{function!r} is none of the functions {known}; is {guess}(...) meant?")
        self.sum(depth)
        if function in BINARY:
            self.expect(",")
            self.sum(depth)
        self.expect(")")
        self.apply(function)

    def apply(self, operation: str) -> None:
        """Operations on numbers are done at once, so that every other one meets a tensor."""
        count = 1 + (operation in BINARY)
        operands = self.steps[-count:]
        if any(step.operation != "number" for step in operands):
            self.steps.append(Step(operation))
            return
        del self.steps[-count:]
        numbers = (torch.tensor(s.operand, dtype=torch.float64, device="cpu") for s in operands)
        strict: dict[str, Callable[..., Any]] = {
            "^": torch.pow,
            "log": torch.log,
            "sqrt": torch.sqrt,
        }
        self.push(float((OPERATIONS | strict)[operation](*numbers)))

    def push(self, number: float) -> None:
        if not math.isfinite(number):
            self.fail(f"a part of it comes to {number}")
        self.steps.append(Step("number", number))

    def take(self, *signs: str) -> str | None:
        kind, word = self.tokens[self.place]
        if kind != "sign" or (word := SYNONYMS.get(word, word)) not in signs:
            return None
        self.place += 1
        return word

    def expect(self, sign: str) -> None:
        if self.take(sign) is None:
            self.unexpected(repr(sign) if sign else "an operator")

    def unexpected(self, wanted: str) -> NoReturn:
        kind, word = self.tokens[self.place]
        hints = {"=": "give the right-hand side alone", ".": "write sin(x), not np.sin(x)"}
        hints |= {"|": "write abs(x)", "(": "write products with *"}
        hint = hints.get(word) if kind == "sign" else "write products with *, and `odd names` so"
        got = repr(word) if word else "the end"
        self.fail(f"expected {wanted}, got {got}" + (f"; {hint}" if hint else ""))

    def fail(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot read the formula {self.text!r:.80}: {reason}")
