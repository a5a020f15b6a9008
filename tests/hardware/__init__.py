"""The hardware check, ``python -m tests.hardware``. docs/gpu.md describes it."""
