"""Targets, linking of mod.so, and the runner for each device."""
