"""Model files to static graphs."""

from tvmdeploy.frontend.onnx_graph import load_model

__all__ = ["load_model"]
