"""Open documents, their controller, background edits and crash recovery."""
