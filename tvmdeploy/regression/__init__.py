"""Nightly jobs that measure a suite, keep a history and find regressions."""
