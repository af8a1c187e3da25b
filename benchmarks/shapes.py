"""The [outputs, inputs] of real models' fused matrices."""

LLAMA_1B = [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# The latent and query projections, the attention output, and an expert's two matrices.
DEEPSEEK_V3 = [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)]
