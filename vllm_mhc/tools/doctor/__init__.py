"""`vllm-mhc doctor`: which backend this machine would use, and whether it keeps the contract here."""
