"""Reusable widgets, dialogs, icons and themes."""
