"""The bar that shows a decoder's KV-cache bytes for a chosen batch, length and data type."""

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QAbstractSpinBox, QSpinBox, QWidget

from haibal_gui.analysis import kv_cache
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.widgets.controls import (
    CompactComboBox,
    create_column,
    create_label,
    create_row,
    escape_tooltip,
)

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


class KvCacheBar(QWidget):
    """Visible only while the diagram has causal attention."""

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller = controller
        self._elements = kv_cache.CacheElements()
        self._default_dtype = ""
        self.batch_box = self._create_spin_box("batch", 1, width=44)
        self.length_box = self._create_spin_box("length", kv_cache.DEFAULT_LENGTH, width=68)
        self.dtype_box, self.bytes_label = CompactComboBox(), create_label()
        self.dtype_box.setAccessibleName("KV cache data type")
        self.dtype_box.addItems(list(kv_cache.KV_CACHE_DTYPE_BYTES))
        self.dtype_box.currentTextChanged.connect(self._show_bytes)
        heading = create_row(create_label("KV cache", "muted"), None, self.bytes_label)
        fields = create_row(
            *(create_label("batch"), self.batch_box, create_label("length"), self.length_box),
            *(self.dtype_box, None),
            spacing=6,
        )
        layout = create_column(heading, fields, spacing=4)
        layout.setContentsMargins(8, 6, 8, 6)
        self.setLayout(layout)
        # Counting visits every node, so it follows a burst of edits once.
        self._refresh_timer = QTimer(self, singleShot=True, interval=150)
        self._refresh_timer.timeout.connect(self._refresh)
        controller.graph_reset.connect(self._refresh)
        controller.graph_changed.connect(lambda _: self._refresh_timer.start())
        self._refresh()

    def _create_spin_box(self, name: str, value: int, width: int) -> QSpinBox:
        box = QSpinBox(minimum=1, maximum=2**31 - 1, value=value)
        box.setAccessibleName(f"KV cache {name}")
        box.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
        box.setFixedWidth(width)
        box.valueChanged.connect(self._show_bytes)
        return box

    def _refresh(self) -> None:
        top = self._controller.analysis.top
        self._elements = kv_cache.count_cache_elements(top)
        self.setHidden(not self._elements)
        if (dtype := kv_cache.get_default_cache_dtype(top)) != self._default_dtype:
            self._default_dtype = dtype
            self.dtype_box.setCurrentText(dtype)
        self._show_bytes()

    def _show_bytes(self) -> None:
        sizes = self.batch_box.value(), self.length_box.value()
        byte_count = kv_cache.compute_cache_bytes(
            self._elements, *sizes, self.dtype_box.currentText()
        )
        power = min(max(byte_count.bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
        self.bytes_label.setText(f"{byte_count / 1024**power:.4g} {_BYTE_UNITS[power]}")
        self.bytes_label.setToolTip(
            escape_tooltip(f"{byte_count:,} bytes of keys and values, in causal self-attention")
        )
