"""Whether results are right: inputs, references, and the comparison."""
