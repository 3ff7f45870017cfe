"""Tests of the array view. Expected statistics are computed by hand."""

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication

from haibal_gui.core.tensors import AxisPartition
from haibal_gui.ui.panels.arrays.array_view import ArrayView
from haibal_gui.ui.panels.arrays.downsampling import downsample_matrix
from tests.support.ui_weights import select_option


@pytest.fixture
def view(qtbot):
    array_view = ArrayView()
    qtbot.addWidget(array_view)
    array_view.resize(800, 260)
    array_view.show()
    return array_view


def wait_for_statistics(view, qtbot):
    qtbot.waitUntil(lambda: view.statistics is not None and not view.task_runner.running_tasks)
    view.grab()
    return [value_label.text() for value_label in view.statistic_labels.values()]


def test_non_finite_values_are_reported_and_excluded_from_statistics(view, qtbot):
    view.show_array(np.array([[1, 3], [np.nan, -np.inf]], np.float32))
    assert wait_for_statistics(view, qtbot) == ["1", "3", "2", "1"]
    assert view.non_finite_label.text() == "✕  1 NaN and 1 infinite value"
    assert view.table.table_model.index(1, 0).data() == "NaN"
    assert view.heat_map.image.image[1, 0].tolist() == [0, 200, 60, 255]


def test_head_and_leading_axis_selection(view, qtbot):
    values = np.arange(24).reshape(2, 3, 4)
    view.show_array(values, parts=AxisPartition(1, "head"))
    assert view.matrix.shape == (2, 12)
    select_option(qtbot, view.part_chooser, "head 2")
    assert wait_for_statistics(view, qtbot)[:2] == ["8", "23"]
    view.show_array(values, ("batch", "T", "width"))
    qtbot.keyClick(view.index_spin_boxes[0], Qt.Key.Key_Up)
    assert view.matrix[0].tolist() == [12, 13, 14, 15]


def test_copy_writes_tab_separated_cells(view, qtbot):
    view.show_array(np.array([[0.1, 2], [3, 4]], np.float32))
    view.tabs.setCurrentIndex(1)
    for key in (Qt.Key.Key_A, Qt.Key.Key_C):
        qtbot.keyClick(view.table, key, Qt.KeyboardModifier.ControlModifier)
    qtbot.waitUntil(lambda: QGuiApplication.clipboard().text() == "0.1\t2.0\n3.0\t4.0")


@pytest.mark.parametrize(
    ("array", "expected_maximum"),
    [
        (np.float32(2), "2"),
        (np.zeros((0, 3, 2)), "–"),
        (np.array([True, False]), "1"),
        (np.full(3, np.nan), "–"),
        (np.array([-3e38, 3e38], np.float32), "3e+38"),
    ],
)
def test_edge_case_arrays_report_maximum(view, qtbot, array, expected_maximum):
    view.show_array(array)
    assert wait_for_statistics(view, qtbot)[1] == expected_maximum


def test_downsampling_preserves_outliers():
    values = np.zeros((5000, 900), np.float32)
    values[1234, 5], values[4999, 899] = -7, np.nan
    cells = downsample_matrix(values)
    assert cells.shape == (768, 768)
    assert np.nanmin(cells) == -7
    assert np.isnan(cells[-1, -1])


def test_single_nan_is_visible_after_downsampling(view, qtbot):
    values = np.zeros((3000, 4), np.float32)
    values[1235, 1] = np.nan

    def has_green_pixel():
        image = view.heat_map.grab().toImage()
        pixels = np.frombuffer(image.constBits(), np.uint32)
        return bool((pixels == 0xFF00C83C).any())

    view.show_array(values)
    qtbot.waitUntil(has_green_pixel)
