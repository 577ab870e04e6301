"""The static graph that every model format is imported into."""
