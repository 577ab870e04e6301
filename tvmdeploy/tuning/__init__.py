"""Finding each kernel's fastest configuration by measuring on the device (docs/tuning.md)."""
