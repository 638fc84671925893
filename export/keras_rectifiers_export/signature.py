"""The names, shapes and dtypes that a model takes, and the names of what it returns."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rectifiers.tools.inspection import walk

from . import samples
from .errors import UsageError
from .report import TensorInfo

BATCH = "batch"


@dataclass(frozen=True)
class Signature:
    """A model's inputs, flattened. `structure` is what `pack` nests them into."""

    structure: Any
    inputs: list[TensorInfo]
    declared_batch: int | None = None

    def pack(self, flat: Sequence[Any]) -> Any:
        return tree.pack_sequence_as(self.structure, list(flat))


def resolve(model: Any, sample: Any, given: Any) -> tuple[Signature, list[np.ndarray] | None]:
    """The signature, from `given`, the model or the sample, and the sample fitted to it."""
    found = None if sample is None else samples.read(sample)
    declared = _declared_inputs(model)
    if given is not None:
        signature = _from_specs(given, declared)
    elif declared is not None:
        # A Sequential that was built by calling it records that call's batch size as fixed.
        signature = _describe(declared, free_batch=isinstance(model, keras.Sequential))
    elif found is not None:
        return _from_sample(model, found)
    else:
        raise UsageError(
            f"The model {model.name!r} doesn't declare its inputs, as subclassed models don't. "
            "Give a sample (--sample on the command line) or an input_signature."
        )
    if found is None:
        return signature, None
    if isinstance(found, dict) and declared is not None:
        # A dict of inputs has two sets of names: its keys, and those of its Input layers.
        pairs = zip(tree.flatten(declared), signature.inputs, strict=True)
        alias = {_own_name(tensor): spec.name for tensor, spec in pairs if spec.name not in found}
        found = {alias.get(name, name): array for name, array in found.items()}
    ordered = not isinstance(signature.structure, Mapping)
    return signature, samples.assign(found, signature.inputs, ordered)


def output_names(model: Any, outputs: Any, signature: Signature) -> list[str]:
    """A name for each flattened output: its dict key, else the name of the layer it comes from."""
    names = _names_by_position(outputs, "output")
    if not isinstance(outputs, Mapping):
        own = [model.layers[-1].name] if isinstance(model, keras.Sequential) else []
        own = own or list(getattr(model, "output_names", []))
        names = own if len(own) == len(names) else names
    return _unique(names, taken=[spec.name for spec in signature.inputs])


def _declared_inputs(model: Any) -> Any:
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def _own_name(tensor: Any) -> str:
    if not keras.backend.is_keras_tensor(tensor):
        return tensor.name
    # An unnamed Input's tensor is renamed by saving and loading, and its layer is not.
    return keras.Function(tensor, tensor, name="input").operations[0].name


def _describe(tensors: Any, *, free_batch: bool = False, names: Any = None) -> Signature:
    flat = tree.flatten(tensors)
    if names is None:
        names = _names_by_position(tensors, "input")
        if not isinstance(tensors, Mapping):
            names = [_own_name(t) or n for t, n in zip(flat, names, strict=True)]
    inputs = []
    for name, tensor in zip(_unique(names), flat, strict=True):
        shape = [f"{name}_{axis}" if n is None else n for axis, n in enumerate(tensor.shape)]
        if not shape:
            raise UsageError(f"The input {name!r} has no batch axis, and every input needs one.")
        if free_batch or tensor.shape[0] is None:
            shape[0] = BATCH
        dtype = tensor.dtype
        dtype = dtype if dtype == "any" else keras.backend.standardize_dtype(dtype)
        inputs.append(TensorInfo(name, tuple(shape), dtype))
    return Signature(tree.map_structure(lambda _: 0, tensors), inputs, flat[0].shape[0])


def _from_specs(specs: Any, declared: Any) -> Signature:
    # As for `model.export`, the signature may be wrapped in a list of the call's arguments.
    if isinstance(specs, list | tuple) and len(specs) == 1:
        specs = specs[0]
    flat = tree.flatten(specs)
    if not flat or any(getattr(spec, "shape", None) is None for spec in flat):
        raise UsageError(
            "input_signature must hold a keras.InputSpec or tf.TensorSpec with a shape for each "
            f"input, nested as the model takes them. Received: {specs!r}"
        )
    own = None if declared is None else _describe(declared).inputs
    if own and len(own) != len(flat):
        expected = ", ".join(map(str, own))
        raise UsageError(f"input_signature has {len(flat)} inputs; the model takes {expected}.")
    defaults = own or [TensorInfo(n, (), "float32") for n in _names_by_position(specs, "input")]
    pairs = list(zip(flat, defaults, strict=True))
    tensors = [TensorInfo("", tuple(s.shape), s.dtype or default.dtype) for s, default in pairs]
    names = [getattr(spec, "name", None) or default.name for spec, default in pairs]
    return _describe(tree.pack_sequence_as(specs, tensors), names=names)


def _from_sample(model: Any, found: Any) -> tuple[Signature, list[np.ndarray]]:
    # Keras remembers the shapes, not the dtypes, that a subclassed model was built with.
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        single = len(found) == 1 and isinstance(found, list)
        shapes = tree.map_structure(np.shape, found[0] if single else found)
    loose = _describe(_open_shapes(shapes))
    arrays = samples.assign(found, loose.inputs, not isinstance(loose.structure, Mapping))
    wide = any(layer.compute_dtype == "float64" for layer in (model, *walk(model).values()))
    arrays = [array.astype(_serving_dtype(array, wide), copy=False) for array in arrays]
    inputs = [
        dataclasses.replace(
            spec,
            shape=(BATCH, *array.shape[1:]),
            dtype="string" if array.dtype.kind in "OSU" else array.dtype.name,
        )
        for spec, array in zip(loose.inputs, arrays, strict=True)
    ]
    return Signature(loose.structure, inputs), arrays


def _open_shapes(shapes: Any) -> Any:
    """A nest of shapes as a nest of inputs that only fix their rank."""
    if isinstance(shapes, Mapping):
        return {key: _open_shapes(value) for key, value in shapes.items()}
    if any(isinstance(item, Mapping | list | tuple) for item in shapes):
        return [_open_shapes(item) for item in shapes]
    return TensorInfo("", (None,) * len(shapes), "any")


def _serving_dtype(array: np.ndarray, wide: bool) -> Any:
    """The dtype for an undeclared input, whichever of NumPy's the sample was saved in."""
    if array.dtype.kind == "f" or array.dtype == np.uint8:
        return "float64" if wide else "float32"
    if array.dtype.kind in "iu":
        return "int32" if np.array_equal(array.astype("int32"), array) else "int64"
    return array.dtype


def _names_by_position(structure: Any, stem: str) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(structure)]
    prefix = () if isinstance(structure, Mapping) else (stem,)
    return ["_".join(map(str, (*prefix, *path))) for path in paths]


def _unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    result, used = [], set(taken)
    for name in names:
        candidate, count = name, 0
        while candidate in used:
            count += 1
            candidate = f"{name}_{count}"
        used.add(candidate)
        result.append(candidate)
    return result
