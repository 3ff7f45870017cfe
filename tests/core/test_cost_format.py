import pytest

from haibal_gui.core.cost_format import format_cost
from haibal_gui.core.sizes.algebra import create_symbol

T = create_symbol("T")


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (9216 * T * T + 81064704 * T, "81.1M·T + 9.2k·T²"),
        (T - 1, "T - 1"),
        (12 * (T // 2) + 5, "5 + 12·(T // 2)"),
        (9216, "9,216"),
        (999_500, "1M"),
        (None, "too complex"),
    ],
)
def test_format_cost_abbreviates_coefficients_and_powers(cost, expected):
    assert format_cost(cost) == expected
