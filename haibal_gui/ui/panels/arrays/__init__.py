"""Views of an array: statistics, histogram, heat map and table."""
