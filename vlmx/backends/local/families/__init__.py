"""The architectures that vlmx takes apart: what each needs before loading, its prompt and its tower."""
