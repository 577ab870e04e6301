"""From a graph to a package: rewrites, lowering to kernels, fusion, memory plan, machine code."""
