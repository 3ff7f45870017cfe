"""Expression trees render as Python with the same structure, and values stay literals."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haibal_gui.core.lowering.source_expr import (
    RUNTIME_SIZE,
    BinaryOp,
    FormattedString,
    LambdaExpr,
    Name,
    UnaryOp,
    build_call,
    build_infix,
    build_slice,
    collect_names,
    to_expr,
)
from haibal_gui.core.sizes.algebra import compute_extremum, create_symbol

A, B, C = map(Name, "abc")
SUM = BinaryOp("+", (A, B))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (BinaryOp("*", (SUM, C)), "(a + b) * c"),
        (BinaryOp("-", (SUM, C)), "a + b - c"),
        (BinaryOp("-", (C, SUM)), "c - (a + b)"),
        (BinaryOp("==", (BinaryOp("<", (A, B)), C)), "(a < b) == c"),
        (build_infix("+", [build_infix("*", [A, B]), C]), "(a * b) + c"),
        (UnaryOp("-", SUM), "-(a + b)"),
        (SUM.call_method("sum", dim=(1,)), "(a + b).sum(dim=(1,))"),
        (LambdaExpr("t", SUM)(C), "(lambda t: a + b)(c)"),
        (A.get_item(build_slice(step=-1), build_slice(SUM, step=2)), "a[::-1, a + b :: 2]"),
        (FormattedString((A, '{b}"')), r'f"{a}{{b}}\x22"'),
    ],
)
def test_rendering_respects_precedence(expression, expected):
    assert expression.text == expected


def test_attributes_keywords_and_strings_are_not_variables():
    expression = build_call("f", "a", B.get_attribute("a"), a=A)
    assert collect_names([expression]) == {"f", "a", "b"}
    assert expression.substitute_nodes({A: C}).text == 'f("a", b.a, a=c)'


def test_substitution_adds_required_parentheses():
    assert BinaryOp("*", (C, B)).substitute_nodes({C: SUM}).text == "(a + b) * b"


def test_symbolic_sizes_keep_their_notation():
    height, width = create_symbol("H"), create_symbol("W")
    for size in (
        height // 2 * width,
        3 - height // 2,
        2 * height // 3,
        compute_extremum("max", height, width) // 2,
        0 - height * width,
    ):
        assert to_expr(size).text.replace(RUNTIME_SIZE, "") == str(size)


@settings(max_examples=50, derandomize=True)
@given(st.text())
def test_user_text_stays_a_string_literal(text):
    assert ast.literal_eval(to_expr(text).text) == text
    assert not collect_names([to_expr({text: [text]})])
