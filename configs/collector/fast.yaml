# In this process, without per-step overhead
kind: fast
