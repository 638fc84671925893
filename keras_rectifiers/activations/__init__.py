"""The activations: their formulas, their layers and their names."""
