"""What ``field.equations()`` returns."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from math import floor, isfinite, isnan, log10
from statistics import median
from typing import TYPE_CHECKING, Any

from torchvf.data.layout import Layout, listed
from torchvf.fields.report import WIDTH
from torchvf.model.formula import NAME, parse, quoted
from torchvf.model.written import Equation, Summand

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED = 12  # equations; `text` gives all
PLAIN = range(-4, 5)  # powers of ten that are written without an exponent


class ByColumn(list[Any]):
    """One value for each column, by its position or its name."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        super().__init__(values)
        self.names = tuple(names)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"expected one of the columns {listed(self.names)}, got {key!r}")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


class Equations:
    """A field's equations in the user's names, units and origin. Errors are one standard error.

    Attributes:
        rest: for each column, the RMS of what its equation leaves to kernels, over the velocity's.
            It is 1 for a column with no equation.
        constants: ``name -> (value, std)`` for the fitted numbers inside terms.
        time_unit: what rates are per, for data on dates or durations; else ``None``.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        layout: Layout,
        rest: Sequence[float],
        time_unit: str | None,
        cautions: Sequence[str] = (),
    ) -> None:
        self._cautions = cautions
        self._equations, self._layout, self.time_unit = equations, layout, time_unit
        self.rest = ByColumn(rest, layout.names)
        self.constants = {name: pair for e in equations for name, pair in e.constants.items()}

    @cached_property
    def expressions(self) -> ByColumn:
        """SymPy, one for each column. A column with no equation has an undefined function."""
        from torchvf.fields.equations.algebra import expression, sympy, unknown

        values = {name: sympy.Float(value) for name, (value, _) in self.constants.items()}
        layout, sums = self._layout, dict[int, Any]()
        for equation in self._equations:
            for k, places in equation.outputs.items():
                own = values | {name: expression(text, values) for name, text in places.items()}
                terms = (
                    (1 if each.coefficient == 1 else each.coefficient) * expression(each.term, own)
                    for each in equation.summands
                )
                sums[k] = sympy.Add(sums.get(k, 0), *terms)
        variables = [*layout.names, *layout.input_names]
        return ByColumn(
            [sums[k] if k in sums else unknown(n, variables) for k, n in enumerate(layout.names)],
            layout.names,
        )

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each term, and for each of the `constants`: column, term, coefficient, std."""
        import pandas as pd

        rows = []
        for equation in self._equations:
            constants = [Summand(name, *pair) for name, pair in equation.constants.items()]
            for term, coefficient, std in (*equation.summands, *constants):
                rows.append((equation.column, _bare(term), coefficient, std or 0.0))
        return pd.DataFrame(rows, columns=["column", "term", "coefficient", "std"])

    def latex(self) -> str:
        """An ``aligned`` environment, for use in display mathematics."""
        from torchvf.fields.equations.algebra import latex, latex_name

        def number(value: float, std: float | None) -> str:
            text = _measured(value, std).replace("±", r"\pm")
            return re.sub(r"e(-?\d+)", r" \\times 10^{\1}", text)

        lines = []
        for equation in self._equations:
            terms = _signed(equation, number, latex, r"\,") + [r"+ \dots"] * self._has_rest(
                equation
            )
            lines.append(rf"\frac{{d\,{latex_name(equation.column)}}}{{dt}} &= {' '.join(terms)}")
        for name, pair in self.constants.items():
            lines.append(f"{latex_name(name)} &= {number(*pair)}")
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def text(self, most: int | None = None) -> str:
        """All the equations, or the first ``most``, and what a reader must know of them."""
        shown, lines = self._equations[:most], []
        width = max((len(quoted(equation.column)) for equation in shown), default=0)
        for equation in shown:
            terms = _signed(equation, _measured, _brief, " ")
            if self._has_rest(equation):
                terms.append(f"+ a rest of {_percent(self._rest(equation))}")
            lines += _wrapped(f"{quoted(equation.column):>{width}}' =", terms)
        if hidden := len(self._equations) - len(shown):
            lines.append(f"... and {hidden} more equations")
        constants = {name: pair for e in shown for name, pair in e.constants.items()}
        lines += [f"{quoted(name)} = {_measured(*pair)}" for name, pair in constants.items()]
        for note in self._notes():
            lines += _wrapped("", note.split())
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text(MAX_PRINTED)

    def _rest(self, equation: Equation) -> float:
        return median(self.rest[k] for k in equation.outputs)

    def _has_rest(self, equation: Equation) -> bool:
        return self._rest(equation) > 0

    def _notes(self) -> list[str]:
        covered = {k for equation in self._equations for k in equation.outputs}
        left = [name for k, name in enumerate(self._layout.names) if k not in covered]
        summands = [summand for equation in self._equations for summand in equation.summands]
        notes = {
            "No short equations were found: kernels carry the whole field.": not covered,
            f"No short equation was found for {listed(left)}, which kernels carry.": (
                covered and left
            ),
            "A rest is what kernels or curves add to an equation in the field. It has no formula, "
            "and its size is its share of the RMS velocity. Errors do not count it.": any(
                map(self._has_rest, self._equations)
            ),
            "The tanh steps trace a curve for which no short formula was found. They are no "
            "mechanism, and shift the terms beside them.": any(
                re.search(r"tanh\(-?[\d.]", summand.term) for summand in summands
            ),
            "This field was saved without its posterior. Fit it again for standard errors and for "
            "the shortest form.": any(isnan(summand.std or 0) for summand in summands),
            f"Rates are per {self.time_unit}.": self.time_unit and covered,
        }
        return [note for note, applies in notes.items() if applies] + list(self._cautions)


def _signed(
    equation: Equation,
    number: Callable[[float, float | None], str],
    formula: Callable[[str], str],
    times: str,
) -> list[str]:
    """Each summand with its sign, but for the first one's plus."""
    parts = []
    for term, coefficient, std in equation.summands:
        size, text = number(abs(coefficient), std), formula(term)
        if std is None and coefficient == 1:
            parts.append(f"+ {text}")
            continue
        size = f"({size})" if " " in size and ")" not in size else size
        text = f"({text})" if parse(term).steps[-1].operation in ("+", "-", "neg") else text
        text = text[1:] if text.startswith("1/") else times + text
        parts.append(f"{'-' if coefficient < 0 else '+'} {size}{text * (term != '1')}")
    first, *others = parts or ["+ 0"]
    return [first[2:] if first[0] == "+" else f"-{first[2:]}", *others]


def _measured(value: float, std: float | None) -> str:
    """A value with as many digits as its error, which has two."""
    if not (std and isfinite(std) and value and isfinite(value)):
        return f"{value:.6g}" + (" ± inf" if std and std == float("inf") else "")
    power = floor(log10(abs(value)))
    power = 0 if power in PLAIN else power
    digits = min(max(power + 1 - floor(log10(std)), 0), 12)
    text = f"{value / 10**power:.{digits}f} ± {std / 10**power:.{digits}f}"
    return f"({text})e{power}" if power else text


def _bare(term: str) -> str:
    """A term without the guards that it is evaluated with."""
    column = rf"({NAME}|`(?:[^`]|``)+`)"
    term = re.sub(rf"\bswitch\({column}, [^()]*\)", r"sign(\1)", term)
    return re.sub(rf"\bpositive\({column}\)", r"\1", term)


def _brief(term: str) -> str:
    """A term with its long numbers rounded."""
    long = re.compile(r"`(?:[^`]|``)+`|(?<![\w.])(\d+\.\d{6,}(?:e[-+]?\d+)?)")
    return long.sub(lambda m: f"{float(m[1]):.5g}" if m[1] else m[0], _bare(term))


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


def _wrapped(start: str, parts: Sequence[str]) -> list[str]:
    lines = [start]
    for part in parts:
        if len(lines[-1]) + len(part) >= WIDTH and lines[-1] != start:
            lines.append(" " * len(start))
        lines[-1] += f" {part}" if lines[-1] else part
    return lines
