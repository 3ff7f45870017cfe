"""Conversion of class names to snake case."""

import re


def to_keras_snake_case(class_name: str) -> str:
    """Split words as Keras does: ConvLSTM2D becomes conv_lstm2d, and PReLU becomes p_re_lu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
