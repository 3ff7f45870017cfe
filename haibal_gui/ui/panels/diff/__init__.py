"""The comparison of two models: its drawing, window and commands."""
