"""Assembly of complete Keras and PyTorch scripts."""

from haibal_gui.codegen.scripts.generator import TARGETS, Script, generate_script

__all__ = ["TARGETS", "Script", "generate_script"]
