"""The faults behind a matrix's cells: symptoms → the kernels to blame → shared causes → findings."""
