"""What every stage needs and none owns: errors, files, text, targets, TVM's globals."""
