"""The user's data as batches: sampling it, iterating over it, and fingerprinting it."""
