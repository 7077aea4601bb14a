"""Makes `cuda` mean the selected device, for code that was written for CUDA."""
