"""The `tvm-ext` command. `main` imports TVM late, so that it can say when there is none."""
