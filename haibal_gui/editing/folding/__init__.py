"""Fold Repeated Blocks: replaces the repeated parts of a graph by instances of subnets."""

from haibal_gui.editing.folding.passes import FoldResult, fold_repeated_blocks

__all__ = ["FoldResult", "fold_repeated_blocks"]
