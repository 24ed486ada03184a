"""What the commands share: flag parsing, loading the network and the data, and the printed summary."""
