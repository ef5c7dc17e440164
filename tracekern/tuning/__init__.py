"""`autotune=True`: times other plans of each kernel, and keeps the fastest."""
