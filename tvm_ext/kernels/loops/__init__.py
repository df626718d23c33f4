"""The kernels. Each is plain data that proposes schedules, packs weights and writes TIR."""
