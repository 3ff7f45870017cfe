"""Importers that translate other frameworks' models into diagrams."""
