"""Reading images and arrays from disk, and preprocessing them."""
