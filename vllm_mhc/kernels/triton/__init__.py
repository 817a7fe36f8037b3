"""Our own fused kernels, for NVIDIA GPUs and Ascend. docs/triton.md explains the design."""
