"""Import of Keras 2 and 3 models, without Keras. See docs/keras.md."""
