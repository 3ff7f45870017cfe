"""Handlers of the actions in menus and the toolbar."""
