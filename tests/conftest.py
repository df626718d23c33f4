import os

os.environ.setdefault("TOPHUB_LOCATION", "NONE")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Test workers run side by side; TVM's pool would pin them all to the first core.
os.environ.setdefault("TVM_BIND_THREADS", "0")
