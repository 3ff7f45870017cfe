"""Quick fixes: candidates, verification by trial inference, and application."""
