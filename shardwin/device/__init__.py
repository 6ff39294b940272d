"""CUDA: the buffer on a GPU, and the transfer of batches."""
