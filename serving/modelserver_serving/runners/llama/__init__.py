"""The llama.cpp backend, on the low-level bindings of llama-cpp-python."""
