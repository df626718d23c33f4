"""The vocabulary that kernels are written in: loops, views, formulas and vector maths."""
