"""The loops that several kernels share: register tiles, contractions and sliding windows."""
