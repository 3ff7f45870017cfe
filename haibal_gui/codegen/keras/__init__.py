"""Generation of Keras functional API code."""
