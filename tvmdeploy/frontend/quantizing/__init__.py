"""`--quantize`: a float model and sample inputs become a model with 8-bit tensors."""
