"""Dock panels and their dialogs."""
