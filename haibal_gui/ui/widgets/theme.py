"""The light and dark themes."""

import json
from collections.abc import Callable
from functools import cache
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QGuiApplication, QPalette

from haibal_gui.core.layer.base import Layer
from haibal_gui.core.resources import RESOURCES

THEME_PREFERENCES = ("system", "light", "dark")


class Theme:
    """A colour scheme. Each colour in resources/themes.json is an attribute."""

    def __init__(self, name: str) -> None:
        themes = json.loads((RESOURCES / "themes.json").read_bytes())
        self.name = name
        self._hex_codes: dict[str, str] = themes[name]
        self._colours = {key: QColor(code) for key, code in self._hex_codes.items()}
        self._category_colours = {key: QColor(code) for key, code in themes["families"].items()}

    def __getattr__(self, colour: str) -> QColor:
        try:
            return self._colours[colour]
        except KeyError:
            raise AttributeError(colour) from None

    def get_category_colour(self, name: str) -> QColor:
        return self._category_colours.get(name, self.faint)

    def build_style_sheet(self) -> str:
        template = Template((RESOURCES / "window.qss").read_text("utf-8"))
        return template.substitute(self._hex_codes, resources=RESOURCES.as_posix())

    def build_palette(self) -> QPalette:
        palette, role = QPalette(self.panel, self.window), QPalette.ColorRole
        for colour, roles in {
            "text": (
                role.WindowText,
                role.Text,
                role.ButtonText,
                role.ToolTipText,
                role.HighlightedText,
            ),
            "field": (role.Base,),
            "stripe": (role.AlternateBase,),
            "panel": (role.ToolTipBase,),
            "chosen": (role.Highlight,),
            "accent": (role.Link, role.Accent),
            "faint": (role.PlaceholderText,),
        }.items():
            for colour_role in roles:
                palette.setColor(colour_role, self._colours[colour])
        for colour_role in (role.WindowText, role.Text, role.ButtonText):
            palette.setColor(QPalette.ColorGroup.Disabled, colour_role, self.faint)
        return palette


load_theme: Callable[[str], Theme] = cache(Theme)
_choice = "system"


def set_preference(choice: str) -> None:
    global _choice
    _choice = choice if choice in THEME_PREFERENCES else "system"


def get_preference() -> str:
    return _choice


def get_current_theme() -> Theme:
    if _choice != "system":
        return load_theme(_choice)
    dark = QGuiApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
    return load_theme("dark" if dark else "light")


def get_colour_category(layer_class: type[Layer]) -> str:
    """Return the category that selects a node's colour. Define Weights has its own."""
    return "Weights" if layer_class.type_name == "DefineWeights" else layer_class.category


def blend_colours(base: QColor, tint: QColor, fraction: float) -> QColor:
    pairs = ((base.red(), tint.red()), (base.green(), tint.green()), (base.blue(), tint.blue()))
    red, green, blue = (round(a + (b - a) * fraction) for a, b in pairs)
    return QColor(red, green, blue)
