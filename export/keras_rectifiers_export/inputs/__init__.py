"""What a model takes: its sample, its signature, and the sizes and values that it accepts."""
