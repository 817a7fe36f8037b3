import os

# Triton reads the variable when it is imported, so test_interpreter.py runs these in a process of their own.
collect_ignore = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["interpreted"]
