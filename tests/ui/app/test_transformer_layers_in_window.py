"""The status bar and the inspector, for attention and a mixture of experts."""

from tests.support.diagrams import make_input, make_node


def test_status_bar_shows_total_and_active_parameters(driver):
    experts = make_node("moe", "MixtureOfExperts", "x", hidden_dim=5, num_experts=8)
    driver.load_nodes(make_input("x", "T", 4), experts)
    text = driver.window.totals.statistics_label.text()
    assert f"{4 * 8 + 8 * 3 * 4 * 5} parameters" in text
    assert f"{4 * 8 + 2 * 3 * 4 * 5} active" in text


def test_inspector_shows_rotary_parameters_only_where_they_apply(driver):
    def list_visible(*names):
        form = driver.find_field("rotary").parentWidget()
        fields = {field.objectName(): field for field in form.children() if field.isWidgetType()}
        return [name for name in names if not fields[name].isHidden()]

    names = ("rotary_base", "rotary_low_freq_factor", "rotary_truncate")
    ports = {"query": "x", "value": "x"}
    attention = make_node("attention", "MultiHeadAttention", ports, num_heads=2, key_dim=4)
    driver.load_nodes(make_input("x", "T", 4), attention)
    driver.select_nodes("attention")
    assert list_visible(*names) == []
    assert driver.find_field("use_key_bias").text() == "use_key_bias"
    assert driver.find_field("use_key_bias").isChecked()
    driver.choose_option("rotary", "half_split")
    assert list_visible(*names) == ["rotary_base"]
    driver.choose_option("rotary_scaling", "yarn")
    assert list_visible(*names) == ["rotary_base", "rotary_truncate"]
