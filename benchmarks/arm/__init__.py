"""Modelled cycles on ARM cores: qemu counts the executed blocks, and llvm-mca prices them."""
