"""Tracing of sizes to their origins, and explanations of them."""
