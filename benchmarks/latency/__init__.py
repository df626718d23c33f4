"""How fast models run: against stock TVM and the peers, and after tuning."""
