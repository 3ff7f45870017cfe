"""Editing operations on a transaction."""
