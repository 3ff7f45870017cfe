"""The part of the importer that uses PyTorch.

It also runs in Python environments that lack haibal-gui, so it has only relative imports of its
own modules.
"""
