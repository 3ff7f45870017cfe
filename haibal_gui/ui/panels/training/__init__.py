"""The Train panel: data, settings, curves, evaluation and runs."""
