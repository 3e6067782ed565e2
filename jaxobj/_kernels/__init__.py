"""Row kernels, tiling and the streamed head, laid out for the machine that runs them."""
