"""The kernels and library calls that an op can use, and the rule that chooses among them."""
