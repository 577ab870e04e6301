"""Comparing a package with a reference runtime. Nothing here imports TVM."""
