"""Checks a package that generates tokens against ONNX Runtime."""
