"""Samples as people save them."""

import keras
import numpy as np
import pytest
from keras import layers

from exporting import chain
from keras_rectifiers_export import UsageError
from keras_rectifiers_export.capture.signature import resolve

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 4, 4, 1)).astype("float32")
LABELS = np.arange(4)
IDS = np.int32([[1, 2, 3], [4, 5, 6], [7, 8, 9], [0, 1, 2]])


def saved(tmp_path, *arrays, **named):
    file = tmp_path / "échantillon un.npz"
    np.savez(file, *arrays, **named)
    return file


def assert_reads_as(model, sample, *clean):
    _, (arrays,) = resolve(model, sample, None)
    for array, expected in zip(arrays, clean, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def image_model():
    return chain((4, 4, 1), layers.Flatten())


def two_input_model(as_dict=False):
    image, ids = keras.Input((4, 4, 1), name="image"), keras.Input((3,), dtype="int32", name="ids")
    return keras.Model({"image": image, "tokens": ids} if as_dict else [image, ids], image)


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8", ">f4", "float16"])
def test_any_dtype_that_holds_the_values(dtype, tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(IMAGES.astype(dtype)))
    _, ((array,),) = resolve(image_model(), tmp_path / "x.npy", None)
    np.testing.assert_array_equal(np.asarray(array), IMAGES, strict=True)


def test_missing_axes_and_plain_lists():
    assert_reads_as(image_model(), IMAGES[0], IMAGES[:1])
    assert_reads_as(image_model(), IMAGES[..., 0], IMAGES)
    assert_reads_as(image_model(), IMAGES.tolist(), IMAGES)
    assert_reads_as(image_model(), keras.ops.convert_to_tensor(IMAGES), IMAGES)


def test_labels_beside_the_inputs(tmp_path):
    assert_reads_as(image_model(), saved(tmp_path, LABELS, IMAGES), IMAGES)
    assert_reads_as(image_model(), saved(tmp_path, pixels=IMAGES, classes=LABELS), IMAGES)
    assert_reads_as(image_model(), saved(tmp_path, x_test=IMAGES, y_test=IMAGES + 1), IMAGES)
    assert_reads_as(image_model(), saved(tmp_path, IMAGES, LABELS.astype(object)), IMAGES)
    assert_reads_as(image_model(), (IMAGES, LABELS), IMAGES)
    square = IMAGES[:, 0, :, 0]  # Four labels would also pass for one example of four features.
    assert_reads_as(chain((4,), layers.ReLU()), saved(tmp_path, square, LABELS), square)


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs(as_dict, tmp_path):
    model = two_input_model(as_dict)
    assert_reads_as(model, saved(tmp_path, ids=IDS.astype("int64"), image=IMAGES), IMAGES, IDS)
    assert_reads_as(model, saved(tmp_path, IMAGES, IDS.astype(float), LABELS), IMAGES, IDS)
    assert_reads_as(model, saved(tmp_path, b=IMAGES, a=IDS, labels=LABELS), IMAGES, IDS)
    assert_reads_as(model, [IMAGES[0], IDS[0]], IMAGES[:1], IDS[:1])


def test_twin_inputs_go_by_position_or_by_name(tmp_path):
    left, right = keras.Input((4, 4, 1), name="left"), keras.Input((4, 4, 1), name="right")
    model = keras.Model([left, right], left - right)
    assert_reads_as(model, saved(tmp_path, IMAGES, -IMAGES, LABELS), IMAGES, -IMAGES)
    assert_reads_as(model, saved(tmp_path, right=-IMAGES, left=IMAGES), IMAGES, -IMAGES)
    with pytest.raises(UsageError, match="ambiguous"):
        resolve(model, saved(tmp_path, a=IMAGES, b=-IMAGES), None)


def test_an_ambiguous_sample_says_what_was_expected_and_found(tmp_path):
    with pytest.raises(UsageError) as caught:
        resolve(image_model(), saved(tmp_path, train=IMAGES, test=IMAGES[:2].astype("uint8")), None)
    for part in ("ambiguous", "x [batch, 4, 4, 1] float32", "test [2, 4, 4, 1] uint8"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ([IMAGES, IDS + 0.5], "for the input 'ids'"),
        ([IMAGES, IDS.astype("int64") + 2**40], "for the input 'ids'"),
        ([IMAGES.astype(float) * 1e300, IDS], "for the input 'image'"),
        ([IMAGES[:, :2], IDS], "for the input 'image'"),
        ([IMAGES.astype(str), IDS], "for the input 'image'"),
        ({"image": IMAGES}, "for the input 'ids'"),
        ([IMAGES[:2], IDS], "different number of examples"),
        ([IMAGES[:0], IDS[:0]], "is empty"),
        ([[1, 2], [3]], "one array per input"),
    ],
)
def test_values_are_never_changed_to_fit(sample, message):
    with pytest.raises(UsageError, match=message):
        resolve(two_input_model(), sample, None)


def test_unreadable_files(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    np.savez(tmp_path / "pickled.npz", np.array([{}], object))
    (tmp_path / "cut.npz").write_bytes(saved(tmp_path, IMAGES).read_bytes()[:100])
    (tmp_path / "table.csv").write_text("1,2,3\n")
    (tmp_path / "empty.npy").touch()
    for name in ("pickled.npy", "pickled.npz", "cut.npz", "table.csv", "empty.npy", "missing.npy"):
        with pytest.raises(UsageError, match="Can't read the sample"):
            resolve(image_model(), tmp_path / name, None)
