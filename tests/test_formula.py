"""The parser of equation text, and the saved term that evaluates it."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchvf.model.chart import Chart
from torchvf.model.formula import MAX_DEPTH, MAX_LENGTH, parse, quoted, renamed
from torchvf.model.symbolic import Symbolic

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x^2", -4),
        ("2**-x", 0.25),
        ("x^y^2", 512),
        ("x - y - 1", -2),
        ("x / y / 2", 1 / 3),
        ("(-x)^3 + (-2)^2", -4),
        ("1.5e-1*x + .5", 0.8),
        ("min(x, 1) + max(1, y) + Max(x, y)", 7),
        ("sin(pi/x) · ln(y) − Abs(-x)", math.log(3) - 2),
        ("`a b` + x[-1] + lambda", 18),
    ],
)
def test_text_means_what_it_does_on_paper(text, value):
    values = {"x": 2, "y": 3, "a b": 5, "x[-1]": 6, "lambda": 7}
    assert float(parse(text)({k: tensor(v) for k, v in values.items()})) == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('file')", "none of the functions"),
        ("x.real", "np.sin"),
        ("2x", "products with"),
        ("sine(x)", r"sin\(...\) meant"),
        ("y = x", "right-hand side"),
        ("(x", "got the end"),
        ("", "got the end"),
        ("min(x)", "expected ','"),
        ("9^9^9^9", "comes to inf"),
        ("log(-1)", "comes to nan"),
        ("(" * (MAX_DEPTH + 1) + "x" + ")" * (MAX_DEPTH + 1), "nested"),
        ("-" * 999 + "x", "nested"),
        ("x+" * MAX_LENGTH + "x", "characters"),
    ],
    ids=lambda text: text[:12],
)
def test_other_text_is_refused_with_its_reason(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


@quick
@given(st.lists(st.sampled_from([*"x1.e+-*/^(),` '[]", "sin(", "min(", "**"])).map("".join))
def test_any_text_is_refused_or_has_a_value(text):
    try:
        formula = parse(text)
    except ValueError:
        return
    assert isinstance(formula(dict.fromkeys(formula.names, tensor(0.7))), float | torch.Tensor)


@quick
@given(st.text(min_size=1))
def test_any_name_can_stand_in_a_formula(name):
    assert parse(renamed("sin(sin) + 1", {"sin": quoted(name)})).names == (name,)


@pytest.fixture
def pendulum():
    chart = Chart(
        centre=tensor([20.0, 1.0]),
        scale=tensor([180 / math.pi, 3.0]),
        noise=tensor([0.1, 0.1]),
        frame=tensor([]),
        angles=torch.tensor([0]),
        angle_scale=tensor([0.6]),
        input_centre=tensor([2.0]),
        input_scale=tensor([0.5]),
        step=tensor(0.1),
        rate=tensor(1.0),
        span=tensor([0.0, 1.0]),
    )
    formulas = [parse("v"), parse("u - a*sin(angle*pi/180) - v^2/(K + v^2)")]
    term = Symbolic.of(formulas, ["angle", "v", "u"], {"a": 2.0, "K": 3.0}, chart)
    x, u = tensor([[30.0, 1.0], [-90.0, 3.0]]), tensor([[0.0], [1.0]])
    arguments = torch.cat([chart.lift(chart.encode(x)), chart.encode_inputs(u)], 1)
    return term.with_covariance(tensor([[0.04, 0.0], [0.0, 0.01]])), arguments


def test_a_term_answers_in_working_coordinates_under_vmap_and_compile(pendulum):
    term, arguments = pendulum
    expected = term.chart.encode_change(tensor([[1.0, -1.25], [3.0, 2.25]]))
    assert torch.allclose(term(arguments), expected)
    assert torch.allclose(torch.vmap(term)(arguments[:, None])[:, 0], expected)
    assert torch.allclose(torch.compile(term, fullgraph=True, backend="eager")(arguments), expected)


def test_a_terms_variance_is_that_of_its_draws(pendulum):
    term, arguments = pendulum
    drawn = term.draw(4000, torch.Generator().manual_seed(0))
    values = torch.vmap(lambda own: torch.func.functional_call(term, own, arguments))(drawn)
    assert torch.allclose(values.var(0), term.variance(arguments), rtol=0.1)


def test_saved_text_is_parsed_again(pendulum):
    term, arguments = pendulum
    state, loaded = term.state_dict(), Symbolic()
    loaded.load_state_dict(state)
    assert torch.equal(loaded(arguments), term(arguments))
    description = json.loads(bytes(state["_extra_state"].tolist()))
    description["formulas"][0] = "print(v)"
    state["_extra_state"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    with pytest.raises(ValueError, match="none of the functions"):
        Symbolic().load_state_dict(state)
