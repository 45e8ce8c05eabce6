"""Any text gives a result or a clear error, quickly, and is never executed as code."""

import os
import pickle
import random
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.estimators.least_squares import read_model
from jaxreg.formula.curve import parse_curve
from jaxreg.runtime.threads import run_in_worker

ROUNDS = int(os.environ.get("JAXREG_FUZZ_ROUNDS", 1500))
ATOMS, CALLS, OPTIONS, OPERATORS = map(
    str.split,
    (
        """x z c g y a b pi . 0 1 2 -1 0.5 1e999 99999999999999999999 1j None True 'a' ''
        `x` `a-b` `` Intercept np.pi x.real x[0] [1,2] () ... é _0 __quoted0__ __import__""",
        "I C Q log np.exp where clip poly bs center scale contr.sum contr.treatment eval",
        "df degree knots levels raw base contrasts ddof lower_bound extrapolation",
        "+ + + - * : / ** ^ | ~ % < == = , & @ // %in% and or",
    ),
)
NOISE = [*"()[]{}`'\"\\#\n\0;$!", "lambda:", ":=", "f'{x}'", " for x in "]


def draw_expression(rng, depth):
    def inner():
        return draw_expression(rng, depth - 1)

    match rng.randrange(8) if depth else 0:
        case 0 | 1 | 2:
            return rng.choice(ATOMS[:4] if rng.random() < 0.6 else ATOMS)
        case 3 | 4:
            return f"{inner()} {rng.choice(OPERATORS)} {inner()}"
        case 5:
            return rng.choice(["({})", "{{{}}}", "-{}", "[{}]"]).format(inner())
    extra = [inner(), rng.choice(ATOMS), f"{rng.choice(OPTIONS)}={rng.choice(ATOMS)}"]
    return f"{rng.choice(CALLS)}({', '.join([inner(), *rng.sample(extra, rng.randrange(2))])})"


def draw_texts(seed, pattern, rounds=ROUNDS):
    rng = random.Random(seed)
    for _ in range(rounds):
        left = "y" if rng.random() < 0.8 else draw_expression(rng, 1)
        text = pattern.format(left, draw_expression(rng, rng.randrange(1, 4)))
        if rng.random() < 0.15:
            index = rng.randrange(len(text))
            text = text[:index] + rng.choice(NOISE) + text[index + rng.randrange(2) :]
        yield text


def count_outcomes(call, cases):
    """Count the cases that return a result. Every error must have a jaxreg message."""
    results, failures = 0, []
    for text in cases:
        try:
            with warnings.catch_warnings(action="ignore"):
                call(text)
            results += 1
        except Exception as error:
            last = error.__traceback__
            while last.tb_next:
                last = last.tb_next
            subset = last.tb_frame.f_globals["__name__"].startswith("jaxreg")
            is_jaxreg_message = str(error).startswith("Cannot") or str(error).endswith((".", "?"))
            if not (subset and is_jaxreg_message and type(error) in (ValueError, TypeError)):
                failures.append(f"{text!r}: {error!r} in {last.tb_frame.f_code.co_name}")
    assert not failures, "\n".join(failures[:60])
    return results


@pytest.fixture
def small_frame(data):
    return data[["x", "z", "c", "g", "y"]].head(40)


def test_random_formulas_fit_or_raise_cleanly(small_frame):
    def design(text):
        sample = read_model(text, small_frame, ColumnRoles.from_arguments(), None)[0]
        columns = np.empty((len(sample.design.names) + 1, len(small_frame)))
        run_in_worker(lambda: sample.write(slice(None), columns))
        assert np.isfinite(columns[:, sample.keep]).all()

    assert count_outcomes(design, draw_texts(0, "{} ~ {}")) > ROUNDS / 10


def test_random_nonlinear_formulas_fit_or_raise_cleanly(small_frame):
    def curve(text):
        parsed, model = parse_curve(text, ["a", "b"], {}, small_frame.columns, {})
        sample = read_sample(parsed, Frame(small_frame), ColumnRoles.from_arguments(), {})
        model.compute_mean([1.0, 2.0], model.compute_inputs(sample.design, sample.rows.values))

    cases = draw_texts(1, "{} ~ a + b * {}", ROUNDS // 2)
    assert count_outcomes(lambda text: run_in_worker(lambda: curve(text)), cases) > ROUNDS / 20


def test_random_restrictions_evaluate_or_raise_cleanly(small_frame):
    fit = jaxreg.ols("y ~ x + z + g", small_frame)
    cases = draw_texts(2, "{1} = 1", ROUNDS // 2)
    assert count_outcomes(lambda text: str(jaxreg.wald(fit, text)), cases) > ROUNDS / 20


@pytest.mark.parametrize(
    "code",
    [
        "__import__('sys').modules.update(marker=1)",
        "eval('__import__(\"sys\").modules.update(marker=1)')",
        "I([__import__('sys').modules.update(marker=1) for _ in (1,)])",
        "C(c, levels=__import__('sys').modules.update(marker=1))",
        "C(c, contr.treatment(__import__('sys').modules.update(marker=1)))",
        "{np.testing.sys.modules.update(marker=1)}",
        "np.load(x)",
        "I(x.__class__.__base__)",
    ],
)
def test_text_runs_no_code(small_frame, code):
    for call in (
        lambda: jaxreg.ols(f"y ~ x + {code}", small_frame),
        lambda: jaxreg.ols(f"y ~ x | {code}", small_frame),
        lambda: jaxreg.ols(f"{code} ~ x", small_frame),
        lambda: jaxreg.nls(f"y ~ a * {code}", small_frame, params=["a"]),
        lambda: jaxreg.wald(jaxreg.ols("y ~ x", small_frame), f"x = {code}"),
    ):
        with pytest.raises(ValueError, match=r"Cannot|no column|must be one|are columns"):
            call()
    assert "marker" not in sys.modules


MANY = [f"v{j}" for j in range(40)]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x" + " + x" * 60_000, "characters"),
        ("log(" * 300 + "x" + ")" * 300, "nested"),
        ("I(" + "-" * 3000 + "x)", "nested"),
        ("I(x" + "+x" * 9000 + ")", "nested"),
        ("I(x" + "**x" * 900 + ")", "nested"),
        ("I(" + "<".join("x" * 3000) + ")", "nested"),
        ("I(" + "x < (" * 60 + "x" + ") < x" * 60 + ")", "comparison"),
        ("(x + z)**(99999999)", "terms"),
        ("*".join(MANY), "terms"),
        (f"({'+'.join(MANY)})**30", "terms"),
        ("(x + z)**99999999", "terms"),
        (".**9", "terms"),
        ("x | " + "*".join(MANY), "terms"),
        (":".join(f"C({name})" for name in MANY), "factors"),
        ("poly(x, 99999999)", "degree"),
        ("poly(x, 99999999, raw=True)", "degree"),
        ("bs(x, df=99999999)", "df"),
        ("bs(x, degree=99999999)", "degree"),
    ],
    ids=lambda text: text[:20],
)
def test_formula_over_a_limit_raises(small_frame, terms, message):
    with pytest.raises(ValueError, match=message) as caught:
        jaxreg.ols(f"y ~ {terms}", small_frame.assign(**dict.fromkeys(MANY, small_frame.g)))
    assert len(str(caught.value)) < 1000


def test_maximum_factor_count_is_supported(small_frame):
    term = ":".join(f"C({name})" for name in MANY[:8])
    frame = small_frame.assign(**dict.fromkeys(MANY, small_frame.x > 0))
    assert (
        len(read_model(f"y ~ {term}", frame, ColumnRoles.from_arguments(), None)[0].design.names)
        == 256
    )


def test_long_formula_within_the_limits_is_accepted(rng):
    names = [f"a_rather_long_name_{j}" for j in range(2000)]
    frame = pd.DataFrame(rng.normal(size=(5, 2001)), columns=["y", *names])
    formula = f"y ~ {' + '.join(names)} + I({' + '.join(names[:140])})"
    sample = read_model(formula, frame, ColumnRoles.from_arguments(), None)[0]
    assert len(pickle.loads(pickle.dumps(sample)).design.names) == 2002
