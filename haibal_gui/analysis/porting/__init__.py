"""Warnings about PyTorch weights that have the right shape but another feature order."""
