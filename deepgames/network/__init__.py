"""Gates and zannis, layers, errors, path sums and architectures."""
