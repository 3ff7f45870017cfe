"""Weight values: sources, initializers and layout conversion."""
