"""Libraries for Cortex-M, with and without an Ethos-U."""
