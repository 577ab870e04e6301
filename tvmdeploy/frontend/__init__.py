"""Model files to static graphs."""
