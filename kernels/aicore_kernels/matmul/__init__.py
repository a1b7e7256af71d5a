"""The grouped matmul: argument checks, operand records, generated kernels and a float64 reference."""
