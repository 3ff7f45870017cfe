"""The upstream cause of a shape error, and parameter changes that would correct it."""
