"""Verify Against Source in the window."""

from haibal_gui.model.nodes import replace
from haibal_gui.ui.widgets import dialogs
from tests.support.onnx_models import save_model


def test_verify_selects_the_first_layer_that_differs(driver, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(dialogs, "show_message", lambda _, text, **__: messages.append(text))
    text = """g (float[N, 4] x) => (float[N, 2] y) {
        a = LeakyRelu<alpha=0.2>(x)  y = MatMul(a, w) }"""
    driver.open_file(save_model(tmp_path, text, w=(4, 2)))
    driver.trigger_action("verify")
    driver.wait_for_tasks()
    assert messages[0].startswith("The diagram matches model.onnx")
    with driver.controller.record_edit("Change the slope") as transaction:
        transaction.put_node(replace(driver.nodes["leaky_relu"], params={"negative_slope": 0.5}))
    driver.trigger_action("verify")
    driver.wait_for_tasks()
    assert "first layer that differs from model.onnx is leaky_relu" in messages[1]
    assert list(driver.selected_names) == ["leaky_relu"]
