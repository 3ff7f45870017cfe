"""Readers and writers of named arrays. Independent of diagrams; numpy loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays.array_file import ArrayEntry as ArrayEntry
    from haibal_gui.serialization.arrays.array_file import ArrayFile as ArrayFile
    from haibal_gui.serialization.arrays.keras_files import name_keras_weights as name_keras_weights
    from haibal_gui.serialization.arrays.keras_outline import KerasLayer as KerasLayer
    from haibal_gui.serialization.arrays.reader import open_arrays as open_arrays
    from haibal_gui.serialization.arrays.tables import parse_table as parse_table
    from haibal_gui.serialization.arrays.writer import get_table_paths as get_table_paths
    from haibal_gui.serialization.arrays.writer import write_arrays as write_arrays
    from haibal_gui.serialization.arrays.writer import write_tables as write_tables
else:
    _MODULE_BY_SYMBOL = {
        "ArrayFile": "array_file",
        "ArrayEntry": "array_file",
        "KerasLayer": "keras_outline",
        "name_keras_weights": "keras_files",
        "open_arrays": "reader",
        "parse_table": "tables",
        "get_table_paths": "writer",
        "write_arrays": "writer",
        "write_tables": "writer",
    }

    def __getattr__(name):
        if name not in _MODULE_BY_SYMBOL:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_SYMBOL[name]}"), name)
