import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.errors import InputError
from fedquantile.study.formula import parse_formula
from fedquantile.tables.models import FormulaTerms
from fedquantile.tables.typing import as_table

SPLINE = "ns(age, knots=[40, 60], boundary=[18, 90])"
COLUMNS = [
    fq.Column("age"),
    fq.Column("arm", "categorical", ("a", "b", "c")),
    fq.Column("sex", "categorical", ("f", "m")),
    fq.Column("Body Mass"),
]


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("sex:arm + arm + sex", "arm + sex + arm:sex"),
        ("~ 1 + a*b - a:b", "a + b"),
        ("age + age^2 + AGE**3", "age + I(age^2) + I(age^3)"),
        ("I(a^(1/2)) + I(1/a) + I(2*a - 1)", "I(a^0.5) + I(a^-1) + I(a * 2 - 1)"),
        ("I((a-50)^2/10) + log(a)^2", "I((a - 50)^2 / 10) + I(log(a)^2)"),
        ("log(`a b`+1) ~ log(a.b)\n + `x^2`", "log(`a b` + 1) ~ log(`a.b`) + `x^2`"),
        ("ns(age, boundary=c(18, 90), knots=(60, 40))", SPLINE),
        ("splines::ns(age, knots=c(40, 60), Boundary.knots=c(18, 90))", SPLINE),
        ("log(a, 10) + log(a, base=2) + I(5 - a)", "log10(a) + log2(a) + I(a * -1 + 5)"),
        ("a/factor(b) + c %in% a", "a + a:b + a:c"),
        ("(post) - I(pre) ~ a", "I(post - pre) ~ a"),
        ("-(a - (b - `c d`))^2/(a*b) ~ x", "I(-(a - (b - `c d`))^2 / (a * b)) ~ x"),
        # Stored studies' fingerprints rest on these.
        ("(a + b * c)^2", "a + b + c + b:c + a:b + a:c + a:b:c"),
        ("y**2 ~ (1 + a) * {b**2} + (c)^2", "I(y^2) ~ a + I(b^2) + I(c^2) + a:I(b^2)"),
        ("I(3 / a) + I(-2 * a - 0) + class", "I(a^-1 * 3) + I(a * -2 + 0) + `class`"),
    ],
)
def test_a_formula_has_one_spelling(typed, text):
    assert parse_formula(typed).text == text
    assert parse_formula(text).text == text


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("scale(age)", "'scale'"),
        ("np.log(age)", "'np.log'"),
        ("poly(age, 2)", "'poly'"),
        ("log(age, 3)", "log(age, 3)"),
        ("I(age * dose)", "age * dose"),
        ("log(open('made', 'w'))", "'open'"),
        ("{open('made', 'w')}", "'open'"),
        ("ns(age, knots=[open('made', 'w')], boundary=[1, 2])", "'open'"),
        ("log(age)[0]", "'['"),
        ("ns(age, df=3)", "'df'"),
        ("ns(age, knots=[40])", "boundary"),
        ("ns(age, 3, boundary=c(1, 90))", "boundary=[18, 90]"),
        ("ns(age, knots=[10], boundary=[18, 90])", "between"),
        (f"{SPLINE} + {SPLINE.replace('40', '41')}", "two sets of knots"),
        ("a %o% b", "'%o%'"),
        ("I(age > 65)", "'>'"),
        ("factor(log(age))", "factor(log(age))"),
        ("log(a + b", "ends too soon"),
        ("1*x", "no column"),
        ("I(a" + "+1" * 2000 + ")", "too deeply"),
        ("a + (1 | site)", "|"),
        ("y ~ .", "'.'"),
        ("age - 1", "intercept"),
        ("0 + age", "intercept"),
        ("y ~ 1", "no column"),
        ("", "no column"),
        ("body mass", "'mass' cannot stand after 'body'"),
        ("I(1 / y) ~ a", "does not rise"),
        ("y:z ~ a", "'y:z'"),
        ("y - z ~ y + z", "both sides"),
        ("y ~ a + log(Y)", "both sides"),
        ("*".join("abcdefghijklmnopqrstuvwxyz"), "limit"),
        ("(" * 3000 + "a" + ")" * 2999, "formula"),
        ("a+" * 6000 + "a", "limit"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_by_name_and_never_run(text, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(named)):
        parse_formula(text)
    assert not list(tmp_path.iterdir())


PIECES = [
    *"ab01.+-*:^~()[],`'{}|%= \\\n\0é",
    "log(",
    "%in%",
    "factor(",
    "~a",
    "I(",
    "ns(a,",
    "knots=",
    "boundary=[1,3]",
    "1e999",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@example("I(a^1e999)")
@example("a^1e")
@example("0[)")
def test_any_text_is_parsed_or_refused(text):
    try:
        formula = parse_formula(text)
    except InputError:
        return
    assert parse_formula(formula.text).text == formula.text


def test_terms_are_named_and_a_site_holds_those_whose_columns_it_holds():
    terms = FormulaTerms(parse_formula(f"arm * sex + {SPLINE} + log(body_mass)"), COLUMNS)
    assert terms.names == (
        *("arm", "sex", "ns(age)[1]", "ns(age)[2]", "ns(age)[3]", "log(Body Mass)"),
        *("arm[b]:sex[m]", "arm[c]:sex[m]"),
    )
    table = terms.table(as_table(pd.DataFrame({"arm": ["b", "c", None], "sex": "m"})))
    assert table.names == ("arm", "sex", "arm[b]:sex[m]", "arm[c]:sex[m]")
    np.testing.assert_array_equal(table.values[2:], [[1, 0, np.nan], [0, 1, np.nan]])


@pytest.mark.parametrize(
    ("text", "fault"), [("log(arm)", "has levels"), ("arm:sex", "arm \\* sex")]
)
def test_terms_that_cannot_be_fitted_are_refused(text, fault):
    with pytest.raises(InputError, match=fault):
        FormulaTerms(parse_formula(text), COLUMNS)


@given(
    st.sampled_from(
        [
            "log(y + 1)",
            "sqrt(y)",
            "I(y^3 / 7 - 2)",
            "log(2 * y)",
            "log2(log1p(y))",
            "log10(y)",
            "exp(y / 1000)",
        ]
    ),
    st.floats(0.5, 1e4),
)
def test_an_outcomes_transform_is_undone(text, value):
    outcome = parse_formula(f"{text} ~ x").outcome
    assert outcome.undone(outcome.transformed(np.array([value]))) == pytest.approx([value])


def test_a_column_may_be_named_as_pythons_keywords_are():
    formula = parse_formula("log(yield) ~ sqrt(lambda) * class + I(in.ward^2)")
    assert (formula.outcome.column, *formula.columns) == ("yield", "lambda", "class", "in.ward")
