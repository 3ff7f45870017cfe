"""The canvas: scene geometry, painting and input gestures."""
