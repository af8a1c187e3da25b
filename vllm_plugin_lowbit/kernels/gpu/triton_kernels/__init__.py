"""The Triton kernels, for sm_75 and later, each beside the function that launches it."""
