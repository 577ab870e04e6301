"""The CPU templates."""
