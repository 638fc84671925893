"""Not computing the padding of sequences: trimming its columns, and packing the real tokens."""
