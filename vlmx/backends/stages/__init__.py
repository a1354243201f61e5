"""The stages of the pipeline, in the order decode, plan, prompt, encode, reduce, generate, outcomes."""
