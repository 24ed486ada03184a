"""Three trained networks and a sample of Fashion-MNIST: see README.md in this folder."""
