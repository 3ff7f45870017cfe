"""Every model opens with legible text, and with nothing drawn over something else."""

import os

import numpy as np
import pytest
from PySide6.QtCore import QRectF
from PySide6.QtGui import QImage, QPainter

from haibal_gui.core.resources import RESOURCES
from haibal_gui.ui import library
from haibal_gui.ui.canvas import text
from haibal_gui.ui.canvas.painter import Highlights, SceneRenderer
from haibal_gui.ui.widgets import theme
from tests.support.canvas_checks import assert_no_overlaps, build_residual_nodes
from tests.support.diagrams import make_node
from tests.support.ui_driver import process_events

WINDOW_SIZES = [(1600, 1000), (1366, 768)]


@pytest.fixture
def render_texts(driver):
    """Return a function that draws the view, and returns each text's string, size and rectangle."""

    texts = []

    class RecordingPainter(QPainter):
        def drawText(self, point, string):
            pixels, transform = self.font().pixelSize(), self.transform()
            width = text.measure_text_width(string, pixels, self.font().bold())
            rect = QRectF(point.x(), point.y() - 0.7 * pixels, width, 0.7 * pixels)
            if string:
                texts.append((string, pixels * transform.m11(), transform.mapRect(rect)))

    def render_view():
        canvas, texts[:] = driver.canvas, []
        image = QImage(canvas.size(), QImage.Format.Format_RGB32)
        with RecordingPainter(image) as painter:
            SceneRenderer(
                painter,
                canvas.scene,
                theme.load_theme("light"),
                canvas.view,
                canvas.size().toTuple(),
                driver.controller.analysis.top,
                driver.controller.document.subnet_path,
                colouring=canvas.get_colouring(),
            ).paint_scene(Highlights())
        return list(texts)

    return render_view


def assert_legible(driver, render_texts, expected_strings=()):
    """Check the fitted view at both window sizes. Each expected string must be part of a text."""
    assert_no_overlaps(driver.canvas.scene)
    for size in WINDOW_SIZES:
        driver.window.resize(*size)
        process_events()
        driver.canvas.fit_view()
        texts = render_texts()
        assert min(pixels for _, pixels, _ in texts) >= 9
        for index, (string, _, rect) in enumerate(texts):
            assert QRectF(driver.canvas.rect()).contains(rect), string
            assert not [(string, other) for other, _, r in texts[:index] if r.intersects(rect)]
        # A caption can wrap its shape, and a detailed label separates sizes with commas.
        drawn_text = "".join(string for string, _, _ in texts).replace(", ", "×")
        assert not [string for string in expected_strings if string not in drawn_text]


@pytest.mark.parametrize("name", library.EXAMPLES)
def test_example_is_legible_with_its_subnets(driver, render_texts, name):
    driver.open_file(RESOURCES / "examples" / f"{name}.haibal.json")
    instances = {driver.nodes[n].type: n for n in driver.controller.graph_analysis.instances}
    assert_legible(driver, render_texts, list(instances.values()))
    for instance in instances.values():
        driver.canvas.open_node(instance)
        assert_legible(driver, render_texts)
        driver.controller.leave_subnet()


def test_flat_model_shows_its_stages_and_their_shapes(driver, render_texts):
    driver.load_nodes(*build_residual_nodes())
    expected_strings = ["conv2", "56×56×64", "conv3", "28×28×128", "conv5", "7×7×512"]
    assert_legible(driver, render_texts, expected_strings)


def test_no_zoom_draws_text_below_nine_pixels(driver, render_texts):
    driver.open_file(RESOURCES / "examples" / "unet.haibal.json")
    for zoom in np.geomspace(0.1, 1, 14).tolist():
        driver.canvas.zoom_by(zoom / driver.canvas.view.zoom)
        texts = render_texts()
        assert min(pixels for _, pixels, _ in texts) >= 9
        assert zoom < 0.3 or "down2" in [string for string, _, _ in texts]


@pytest.mark.reference
@pytest.mark.parametrize(
    ("application", "expected_strings"),
    [
        # The stages and output sizes of table 1 in each model's paper.
        (
            "ResNet50",
            ["112×112×64", "conv2", "56×56×256", "conv3", "28×28×512", "14×14×1024", "7×7×2048"],
        ),
        ("DenseNet201", ["conv2", "conv3", "conv4", "conv5", "7×7×1920"]),
        ("InceptionV3", ["mixed0–2", "35×35×288", "17×17×768", "8×8×2048"]),
    ],
)
def test_keras_application_is_legible_flat_and_folded(
    driver, render_texts, tmp_path, application, expected_strings
):
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    keras = pytest.importorskip("keras")

    keras.backend.clear_session()
    with keras.StatelessScope(initialize_variables=False):
        config = getattr(keras.applications, application)(weights=None).to_json()
    (tmp_path / "model.json").write_text(config)
    driver.open_file(tmp_path / "model.json")
    assert_legible(driver, render_texts, expected_strings)
    driver.trigger_action("fold")
    driver.wait_for_tasks()
    assert driver.controller.diagram.metadata.subnets
    assert_legible(driver, render_texts, expected_strings[-1:])


def test_truncated_shape_label_ends_with_an_ellipsis(driver, render_texts):
    shape = ["batch", "height_of_the_first_feature_map", "width_of_the_first_feature_map", 3]
    driver.load_nodes(make_node("x", "Input", shape=shape))
    driver.window.resize(*WINDOW_SIZES[0])
    process_events()
    driver.canvas.fit_view()
    (label,) = [string for string, _, _ in render_texts() if "height_of" in string]
    assert label.endswith("…")
