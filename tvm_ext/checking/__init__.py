"""Whether results are right: inputs, references (peers, unoptimised TVM), and the comparison."""
