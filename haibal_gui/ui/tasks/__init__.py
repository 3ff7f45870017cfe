"""Background tasks, with progress and cancellation."""
