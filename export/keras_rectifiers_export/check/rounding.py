"""Measuring how much of a difference rounding alone can explain, by asking TensorFlow itself.

The model runs again with each op's result moved by what a right implementation of that op could
be off by. Depth and cancellation amplify this noise as they do a right file's rounding, and a
value within rounding of a tie or a jump lands on each side of it in turn.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from ..capture import small_values
from ..capture.record import Op, Tensor
from ..capture.replay import Rejected, Step, replay, run_op
from .policy import LIMITS, Policy
from .reference import Case

_SEEDS = 8
_PRODUCTS = set(
    "BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropInput Conv3D "
    "Conv3DBackpropInputV2 CropAndResize Cross Cumprod DepthwiseConv2dNative Einsum "
    "FusedBatchNormV3 HSVToRGB ImageProjectiveTransformV3 LRN MatMul MatrixDeterminant "
    "Prod RGBToHSV ResizeArea ResizeBicubic ResizeBilinear ScaleAndTranslate".split()
)
_SUMS = set("AvgPool AvgPool3D Cumsum Mean SegmentMean SegmentSum Sum UnsortedSegmentSum".split())
_ARITHMETIC = set(
    "AddN AddV2 BiasAdd DivNoNan LeakyRelu Mul RealDiv Reciprocal Sqrt Square "
    "SquaredDifference Sub".split()
)
_FUNCTIONS = set(
    "Acos Acosh Angle Asin Asinh Atan Atan2 Atanh ComplexAbs Cos Cosh Elu Erf Erfc Exp "
    "Expm1 Log Log1p LogSoftmax Pow Rsqrt Selu Sigmoid Sin Sinh Softmax Softplus Softsign "
    "Tan Tanh".split()
)
_LONG_FORMULAS = {"Erfc", "LogSoftmax", "Softmax", "Softplus"}
# Runtimes get these right to a rounding of 1, however small the result.
_RIGHT_TO_ONE = {"Cos", "Elu", "Erfc", "Expm1", "LogSoftmax", "Selu", "Sigmoid", "Sin"}


def noisy_steps(case: Case, policy: Policy) -> Iterator[tuple[Step, list[np.ndarray]]]:
    """Ways to run the case with noise, each followed by its opposite, with their inputs."""
    graph = case.trace.graph
    magnified, varying = small_values.magnified(graph), set(graph.inputs)
    for op in graph.ops:
        if op.type not in ("Shape", "Size") and not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
            for body in op.bodies:
                varying.update(body.inputs, *(inner.outputs for inner in body.all_ops()))
    for seed in range(_SEEDS):
        for sign in (1, -1):
            noise = _Noise(policy, seed, sign, magnified, varying)
            yield noise.step, [noise.narrowed(x) for x in case.inputs]


@functools.cache
def _pool() -> np.ndarray:
    """Drawing afresh would cost more than the model. The length is prime, so no axis repeats it."""
    return np.random.default_rng(0).standard_normal(65_537, "float32").clip(-2, 2)


class _Noise:
    def __init__(
        self, policy: Policy, seed: int, sign: int, magnified: set[Tensor], varying: set[Tensor]
    ) -> None:
        self.policy, self.rng, self.sign = policy, np.random.default_rng(seed), sign
        self.magnified, self.varying = magnified, varying

    def _draw(self, like: np.ndarray, size: float) -> np.ndarray:
        pool, start = _pool(), self.rng.integers(len(_pool()))
        noise = pool[start : start + like.size]
        if noise.size < like.size:
            return np.resize(np.roll(pool, -start) * (self.sign * size), like.shape)
        return noise.reshape(like.shape) * (self.sign * size)

    def _scaled(self, x: np.ndarray, size: float) -> np.ndarray:
        factor = self._draw(x, size).astype(np.promote_types(x.dtype, "float32"), copy=False)
        return (x * (factor + 1)).astype(x.dtype, copy=False)

    def narrowed(self, x: np.ndarray) -> np.ndarray:
        """A file of a coarser type than the model's rounds its inputs too."""
        own = x.dtype.name
        if own not in LIMITS or self.policy.precision(own) == own or _is_whole(x):
            return x
        return self._scaled(x, LIMITS[self.policy.precision(own)].per_step)

    def step(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        dtype = op.outputs[0].dtype.real_dtype.name if op.outputs else ""
        if dtype not in LIMITS:
            return run_op(op, inputs)
        _, per_sum, per_step = LIMITS[self.policy.precision(dtype)]
        is_long = op.type in _PRODUCTS or op.type in _SUMS
        with np.errstate(all="ignore"):
            if is_long:  # Moving the terms moves the result by as much as cancellation would.
                inputs = [
                    tf.convert_to_tensor(self._scaled(np.asarray(x), per_sum))
                    if tensor.dtype.is_floating and tensor in self.varying
                    else x
                    for tensor, x in zip(op.inputs, inputs, strict=True)
                ]
            first, *others = run_op(op, inputs)
            y = np.asarray(first)
            if not y.size:
                return [first, *others]
            if is_long:
                # onnxruntime adds one term at a time, and similar terms all round the same way.
                terms = np.asarray(inputs[0]).size / y.size if op.type in _SUMS else 0
                y = self._scaled(
                    y, per_sum + terms * min(per_step, LIMITS["float32"].per_step) / 32
                )
            elif "FFT" in op.type:
                size = np.sqrt(np.mean(np.abs(y) ** 2, axis=-1, keepdims=True))
                y = y + size * self._draw(y, per_sum)
                y = y + 1j * size * self._draw(y, per_sum) if y.dtype.kind == "c" else y
            elif op.type in _FUNCTIONS:
                y = self._function(
                    op, np.asarray(inputs[0]), y, per_sum if op.type in _LONG_FORMULAS else per_step
                )
            elif op.type in _ARITHMETIC and op.outputs[0] in self.varying and not _is_whole(y):
                y = self._scaled(y, per_step)
                if op.type in ("AddV2", "BiasAdd", "Sub"):  # A file may add in another order.
                    y = y + np.nan_to_num(np.asarray(inputs[0]), posinf=0, neginf=0) * self._draw(
                        y, per_step / 4
                    )
            else:
                return [first, *others]
            return [tf.convert_to_tensor(np.asarray(y, first.dtype.as_numpy_dtype)), *others]

    def _function(self, op: Op, x: np.ndarray, y: np.ndarray, size: float) -> np.ndarray:
        if op.outputs[0] not in self.varying and _is_whole(y):
            return y  # Sizes are worked out from such numbers.
        dtype, y = y.dtype.name, self._scaled(y, size)
        if op.type in _RIGHT_TO_ONE and op.outputs[0] not in self.magnified:
            error = self._draw(y, LIMITS[self.policy.precision(dtype)].per_step / 2)
            return y + (error * (x < 0) if op.type in ("Elu", "Selu") else error)
        if op.type in ("Exp", "Softmax"):  # What underflows may be ranked in any order.
            return y + np.abs(self._draw(y, 1.0)) * self.policy.smallest(dtype)
        return y


def _is_whole(x: np.ndarray) -> bool:
    """Ids, masks and counts are exact."""
    if x.dtype.kind == "c":
        return False
    return all(
        np.array_equal(v, np.round(v)) and np.abs(v).max(initial=0) < 2**24
        for v in (x.flat[:64], x)
    )


def undefined_rows(case: Case, policy: Policy) -> tuple[np.ndarray, str | None]:
    """The examples for which Keras has no answer to insist on, and the first layer with a NaN.

    That is where a layer gives NaN, where enlarged inputs overflow, and where a float is cast to
    an integer that can't hold it.
    """
    rows, culprits = np.zeros(case.rows, bool), []
    outputs = {tensor for tap, tensor in case.trace.taps.items() if tap.kind == "output"}

    def note(bad: np.ndarray) -> None:
        if bad.shape[:1] == rows.shape:
            rows[bad.reshape(len(rows), -1).any(axis=1)] = True
        elif bad.any():
            rows[:] = True

    def step(op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        results = run_op(op, inputs)
        if op.type == "Cast" and op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer:
            x, limits = np.trunc(np.asarray(inputs[0], float)), op.outputs[0].dtype
            note(~((x >= limits.min) & (x <= limits.max)))
        for tensor, value in zip(op.outputs, results, strict=True):
            if tensor.dtype.name in LIMITS and tensor in outputs:
                y = np.asarray(value)
                largest = float(ml_dtypes.finfo(policy.precision(y.dtype.name)).max)
                note(~(np.abs(y) <= largest) if case.gain > 1 else np.isnan(y))
                culprits.extend([op.layer] if np.isnan(y).any() else [])
        return results

    with contextlib.suppress(Rejected), np.errstate(all="ignore"):
        replay(case.trace.graph, case.inputs, step)
    return rows, next(iter(culprits), None)
