"""Writing, reading and resuming a run folder, with its report and TensorBoard logs."""
