"""The names, shapes and dtypes that a model takes, and the names of what it returns."""

import dataclasses
import itertools
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rectifiers import inspection

from ..errors import UsageError
from ..report import TensorInfo
from . import matching, samples

BATCH = "batch"


@dataclass(frozen=True)
class Signature:
    """A model's inputs, flattened. `structure` is what `pack` nests them into.

    `raw` says that they go through a keras-hub task's preprocessor first.
    """

    structure: Any
    inputs: list[TensorInfo]
    declared_batch: int | None = None
    raw: bool = False

    @property
    def ordered(self) -> bool:
        return not isinstance(self.structure, Mapping)

    def pack(self, flat: Sequence[Any]) -> Any:
        return tree.pack_sequence_as(self.structure, list(flat))


# Batches with one array per input. They differ in shape only if a dataset's batches did.
Sample = list[list[np.ndarray]]


def resolve(model: Any, sample: Any, given: Any) -> tuple[Signature, Sample | None]:
    """The signature, from `given`, the model or the sample, and the sample fitted to it."""
    read = None if sample is None else samples.read(sample)
    items: Iterator[samples.Arrays]
    if isinstance(read, samples.Batches):
        one_input = len(tree.flatten(_declared_inputs(model) if given is None else given)) == 1
        items = (_without_labels(one_input, batch) for batch in read.items)
    else:
        items = iter([] if read is None else [read])
    found = next(items, None)
    if sample is not None and found is None:
        raise UsageError("The sample holds no batches. A generator can only be read once.")
    signature = _signature(model, found, given)
    if found is None:
        return signature, None
    alias = {}
    if (declared := _declared_inputs(model)) is not None and not signature.raw:
        # A dict of inputs has two sets of names: its keys, and those of its Input layers.
        pairs = zip(tree.flatten(declared), signature.inputs, strict=True)
        given_names = found if isinstance(found, dict) else ()
        alias = {_own_name(x): spec.name for x, spec in pairs if spec.name not in given_names}
    by_shape: dict[Any, list[list[np.ndarray]]] = {}
    examples = size = 0
    for item in itertools.chain([found], items):
        if isinstance(item, dict):
            item = type(item)({alias.get(name, name): array for name, array in item.items()})
        arrays = matching.assign(item, signature.inputs, signature.ordered)
        by_shape.setdefault(tuple(a.shape[1:] for a in arrays), []).append(arrays)
        examples, size = examples + len(arrays[0]), size + sum(a.nbytes for a in arrays)
        if examples >= samples.MOST_EXAMPLES or size >= samples.MOST_BYTES:
            break
    return signature, [
        group[0] if len(group) == 1 else [np.concatenate(a) for a in zip(*group, strict=True)]
        for group in by_shape.values()
    ]


def resized(model: Any, sample: Any, sizes: Mapping[str, tuple[int | None, ...]]) -> Any:
    """An input_signature that is the model's own but for these inputs. "" names the only one."""
    own, _ = resolve(model, sample, None)
    shapes = {x.name: tuple(n if isinstance(n, int) else None for n in x.shape) for x in own.inputs}
    for name, shape in sizes.items():
        name = name or (own.inputs[0].name if len(shapes) == 1 else "")
        if len(shapes.get(name, ())) != len(shape):
            raise UsageError(
                f"--input needs the name of an input and a size for each of its axes, the batch "
                f"first. The model takes {', '.join(map(str, own.inputs))}."
            )
        shapes[name] = shape
    specs = [keras.InputSpec(x.dtype, shapes[x.name], name=x.name) for x in own.inputs]
    return [own.pack(specs)]


def _without_labels(one_input: bool, batch: Any) -> samples.Arrays:
    """Keras reads a dataset's tuple as inputs, labels and weights."""
    nested = isinstance(batch, tuple) and batch and isinstance(batch[0], tuple | list)
    labelled = isinstance(batch, tuple) and 0 < len(batch) <= 3 and one_input
    return samples.arrays_in(batch[0] if nested or labelled else batch)


def _signature(model: Any, found: samples.Arrays | None, given: Any) -> Signature:
    declared = _declared_inputs(model)
    if has_preprocessor(model):
        raw = _before_preprocessor(model, declared, found, given)
        if raw is not None:
            return dataclasses.replace(raw, raw=True)
    if given is not None:
        return _from_specs(given, declared)
    if declared is not None:
        # A Sequential that was built by calling it records that call's batch size as fixed.
        return _describe(declared, free_batch=isinstance(model, keras.Sequential))
    if found is not None:
        return _from_sample(model, found)
    raise UsageError(
        f"The model {model.name!r} doesn't declare its inputs, as subclassed models don't. "
        "Give a sample (--sample on the command line) or an input_signature."
    )


def has_preprocessor(model: Any) -> bool:
    """Whether this is a keras-hub task whose `predict` prepares its inputs first."""
    return getattr(model, "preprocessor", None) is not None and hasattr(model, "preprocess_samples")


def _before_preprocessor(
    model: Any, declared: Any, found: samples.Arrays | None, given: Any
) -> Signature | None:
    """What a keras-hub task's `predict` takes, or None if the caller means to start after that."""
    own = _describe(declared).inputs
    takes_images = len(own) == 1 and len(own[0].shape) == 4
    if given is not None:
        specs = tree.flatten(given)
        is_text = any("string" in str(getattr(spec, "dtype", "")) for spec in specs)
        if takes_images or is_text or len(specs) != len(own):
            return _from_specs(given, declared if takes_images else None)
        return None
    arrays = list(found.values() if isinstance(found, dict) else found or ())
    if takes_images:
        converter = getattr(model.preprocessor, "image_converter", model.preprocessor)
        name, shape = own[0].name, own[0].shape
        if getattr(converter, "image_size", None) is not None:
            axes = (2, 3) if converter.data_format == "channels_first" else (1, 2)
            shape = tuple(f"{name}_{a}" if a in axes else n for a, n in enumerate(shape))
        is_bytes = any(array.dtype == np.uint8 and array.ndim > 2 for array in arrays)
        return Signature(0, [TensorInfo(name, shape, "uint8" if is_bytes else own[0].dtype)])
    if found is None or arrays[0].dtype == object:
        return Signature(0, [TensorInfo("text", (BATCH,), "string")])
    try:
        matching.assign(found, own, not isinstance(declared, Mapping))
    except UsageError:
        return _from_sample(model, found, {})
    return None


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


def _from_sample(model: Any, found: Any, built: Any = None) -> Signature:
    # Keras remembers the shapes, not the dtypes, that a subclassed model was built with.
    built = (model.get_build_config() or {}) if built is None else built
    shapes = built.get("input_shape")
    if shapes is None:
        found = dict(found) if isinstance(found, dict) else found
        single = len(found) == 1 and isinstance(found, list)
        shapes = tree.map_structure(np.shape, found[0] if single else found)
    loose = _describe(_open_shapes(shapes))
    arrays = matching.assign(found, loose.inputs, loose.ordered)
    layers = (model, *inspection.walk(model).values())
    wide = any(layer.compute_dtype == "float64" for layer in layers)
    inputs = [
        dataclasses.replace(
            spec,
            shape=(BATCH, *array.shape[1:]),
            dtype=_serving_dtype(array, wide),
        )
        for spec, array in zip(loose.inputs, arrays, strict=True)
    ]
    return Signature(loose.structure, inputs)


def _open_shapes(shapes: Any) -> Any:
    """A nest of shapes as a nest of inputs that only fix their rank."""
    if isinstance(shapes, Mapping):
        return {key: _open_shapes(value) for key, value in shapes.items()}
    if any(isinstance(item, Mapping | list | tuple) for item in shapes):
        return [_open_shapes(item) for item in shapes]
    return TensorInfo("", (None,) * len(shapes), "any")


def _serving_dtype(array: np.ndarray, wide: bool) -> str:
    """The dtype for an undeclared input, whichever of NumPy's the sample was saved in."""
    if array.dtype.kind == "f" or array.dtype == np.uint8:
        return "float64" if wide else "float32"
    if array.dtype.kind in "iu":
        return "int32" if np.array_equal(array.astype("int32"), array) else "int64"
    return "string" if array.dtype == object else array.dtype.name


def _names_by_position(structure: Any, stem: str) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(structure)]
    prefix = () if isinstance(structure, Mapping) else (stem,)
    return ["_".join(map(str, (*prefix, *path))) for path in paths]


def identifiers(names: Sequence[str]) -> list[str]:
    """The names as a SavedModel's signature can have them: each is a keyword argument there."""

    def is_fine(name: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not keyword.iskeyword(name)

    plain = (re.sub(r"\W", "_", name, flags=re.ASCII) for name in names if not is_fine(name))
    spare = iter(
        _unique((n if is_fine(n) else f"input_{n}" for n in plain), filter(is_fine, names))
    )
    return [name if is_fine(name) else next(spare) for name in names]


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
