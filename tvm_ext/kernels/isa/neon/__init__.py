"""What AArch64 and Armv7 share. Their own files name the instructions and give the costs."""
