"""Compile a trained model with TVM, then run and measure it on a phone or board."""
