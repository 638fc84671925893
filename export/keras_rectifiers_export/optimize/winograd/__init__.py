"""Winograd's convolution, with 2.25 products a pixel in place of 9 (Lavin and Gray 2016)."""
