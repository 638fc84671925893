"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), and the options that its two examples share."""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np


def parser(description, figure, epochs):
    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--data", type=Path, help="a folder with the four .gz files; default: download them")
    add("--figure", type=Path, default=figure, help="default: %(default)s")
    add("--epochs", type=int, default=epochs, help="default: %(default)s")
    return options


def load(folder):
    """Training images, labels, test images, labels. An image is 784 numbers from 0 to 1."""
    if folder is None:
        parts = keras.datasets.fashion_mnist.load_data()
    else:
        parts = [
            (
                _read(folder / f"{s}-images-idx3-ubyte.gz", 16),
                _read(folder / f"{s}-labels-idx1-ubyte.gz", 8),
            )
            for s in ("train", "t10k")
        ]
    return [a for x, y in parts for a in (x.reshape(-1, 784) / np.float32(255), y)]


def _read(path, header_bytes):
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Give --data the folder with Fashion-MNIST's files.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), "uint8", offset=header_bytes)
