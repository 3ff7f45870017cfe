"""Node geometry and layered graph drawing, independent of Qt."""
