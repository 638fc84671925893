"""Recognizing activations by what they compute, and writing each in its best form."""
