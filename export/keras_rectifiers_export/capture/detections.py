"""keras-hub's NonMaxSuppression for any batch size. Its own code needs to know that size.

That code also compares all boxes with each other, where this compares them with the chosen ones.
ONNX's op isn't used, since it differs on ties, at the threshold, and on boxes that are inside out.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from ..aliases import Layer, TfTensor

_EPSILON = 1e-8  # What keras-hub adds to the area of a union.


def suppress(
    layer: Layer, box_prediction: TfTensor, class_prediction: TfTensor, images: Any = None
) -> Any:
    own, most = layer.bounding_box_format, layer.max_detections
    if "rel" in own or layer.iou_threshold <= 0 or box_prediction.dtype != tf.float32:
        return NotImplemented
    convert = keras.utils.bounding_boxes.convert_format
    boxes = convert(box_prediction, own, "yxyx")
    by_class = ops.sigmoid(class_prediction) if layer.from_logits else class_prediction
    scores = ops.max(by_class, axis=-1)
    spec = tf.TensorSpec([most], tf.int32)
    places = tf.map_fn(
        lambda both: _chosen(layer, *both), (boxes, scores), fn_output_signature=spec
    )
    is_found = places >= 0

    def picked(x: TfTensor) -> TfTensor:
        return tf.gather(x, tf.maximum(places, 0), batch_dims=1)

    return {
        "boxes": tf.where(is_found[..., None], convert(picked(boxes), "yxyx", own), -1.0),
        "confidence": tf.where(is_found, picked(scores), -1.0),
        "labels": tf.where(is_found, ops.argmax(picked(by_class), axis=-1), -1),
        "num_detections": tf.reduce_sum(tf.cast(is_found, tf.int32), axis=1),
    }


def _chosen(layer: Layer, boxes: TfTensor, scores: TfTensor) -> TfTensor:
    """The places of one image's detections, the best first, and then -1."""
    most = layer.max_detections
    # Of equal scores, keras-hub takes the last first.
    waiting = tf.cast(tf.where(scores > layer.confidence_threshold)[::-1, 0], tf.int32)
    waiting = tf.gather(waiting, tf.math.top_k(tf.gather(scores, waiting), tf.size(waiting))[1])

    def take_the_best(waiting: TfTensor, chosen: TfTensor) -> tuple[TfTensor, TfTensor]:
        best, others = tf.gather(boxes, waiting[:1]), tf.gather(boxes, waiting[1:])
        low, high = tf.maximum(best, others)[:, :2], tf.minimum(best, others)[:, 2:]
        shared = _area(tf.maximum(high - low, 0))
        both = _area(best[:, 2:] - best[:, :2]) + _area(others[:, 2:] - others[:, :2])
        is_apart = shared / (both - shared + _EPSILON) < layer.iou_threshold
        # It takes a box with no positive corner for an empty place.
        shown = tf.cast(tf.reduce_any(best > 0), tf.int32)
        left = tf.gather(waiting[1:], tf.where(is_apart)[:, 0])
        return left, tf.concat([chosen, waiting[:shown]], 0)

    _, chosen = tf.while_loop(
        lambda waiting, chosen: (tf.size(waiting) > 0) & (tf.size(chosen) < most),
        take_the_best,
        (waiting, tf.zeros([0], tf.int32)),
        (tf.TensorShape([None]),) * 2,
    )
    return tf.ensure_shape(tf.concat([chosen, tf.fill([most], -1)], 0)[:most], [most])


def _area(sides: TfTensor) -> TfTensor:
    return sides[:, 0] * sides[:, 1]
