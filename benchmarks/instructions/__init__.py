"""Counting the AArch64 instructions of one inference, under qemu."""
