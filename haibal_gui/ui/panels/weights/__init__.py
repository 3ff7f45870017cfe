"""Forms, dialogs and panels for weights and checkpoints."""
