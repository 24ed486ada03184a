"""Latency: the profiler, the latency cache, and the model that predicts latency from a plan's levels."""
