"""The Keras side of an export: a model, its signature, and ways to run it that leave no trace."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_rectifiers.tools.inspection import walk

from . import signature
from .errors import ExportError, UsageError

HALF_TYPES = ("float16", "bfloat16")


class Source:
    """A model ready for export. Inputs and outputs are flat lists, in the signature's order."""

    def __init__(self, model: Any, sample: Any = None, input_signature: Any = None) -> None:
        if keras.backend.backend() != "tensorflow":
            raise ExportError(
                f"Exporting needs Keras's TensorFlow backend, and this process uses "
                f"{keras.backend.backend()}. Save the model with model.save('model.keras'), then "
                "run `keras-rectifiers export model.keras model.onnx`, which loads it under "
                "TensorFlow."
            )
        if not isinstance(model, keras.Model):
            raise UsageError(
                f"Expected a keras.Model. Received: {model!r}. Load a saved model with "
                "keras.saving.load_model, and wrap a single layer in keras.Sequential."
            )
        if not model.built:
            raise UsageError(
                f"The model {model.name!r} isn't built, so it has no trained weights. "
                "Give it a keras.Input, or call it once on a batch."
            )
        self.model = model
        self.layers: dict[str, Any] = walk(model)
        self.signature, self.sample = signature.resolve(model, sample, input_signature)
        self.output_names: list[str] = []  # These two are known after the first call.
        self.output_structure: Any = None
        self._half_policies = [
            (layer, _own_policy(layer))
            for layer in (model, *self.layers.values())
            if layer.compute_dtype in HALF_TYPES and not layer.quantization_mode
        ]

    @property
    def half_types(self) -> list[str]:
        """The half types that the model's own policies compute in."""
        return sorted({policy.compute_dtype for _, policy in self._half_policies})

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Inside the block, the layers with a half-precision policy compute in float32."""
        try:
            for layer, policy in self._half_policies:
                layer.dtype_policy = _Float32Compute(policy.name)
            yield
        finally:
            for layer, policy in self._half_policies:
                layer.dtype_policy = policy

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        """The model at inference, on tensors."""
        outputs = self.model(self.signature.pack(inputs), training=False)
        self.output_names = signature.output_names(self.model, outputs, self.signature)
        self.output_structure = tree.map_structure(lambda _: 0, outputs)
        return tree.flatten(outputs)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The model run eagerly, which shares no graph optimization with the file under test."""
        with keras.StatelessScope():  # Discards updates to seeds and moving averages.
            outputs = self.call([ops.convert_to_tensor(array) for array in arrays])
        return [np.asarray(output) for output in outputs]


class _Float32Compute(keras.DTypePolicy):
    """Keeps the weights' dtype, so that Keras casts half-precision weights up as it reads them."""

    @property
    def compute_dtype(self) -> str:
        return "float32"


def _own_policy(layer: Any) -> Any:
    policy = layer.dtype_policy
    is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
    return policy[layer.path] if is_map and layer.path else policy
