"""Kernel templates, and the parts that they are written with."""
