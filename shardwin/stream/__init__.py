"""Rows to batches: the buffer, the gather, CUDA streams and the dataset."""
