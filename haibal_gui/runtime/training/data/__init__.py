"""Readers of training data: .npz files, tables with a header, and directories of images."""
