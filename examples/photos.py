"""From a pretrained classifier to an ONNX file that takes uint8 photos of any size.

The model is timm's ResNet18, by Ross Wightman: a download of 47 MB. The two photos are
scikit-learn's, by danielbuechele and vultilion. It needs the `hub` extra.
"""

import keras
import keras_hub
import onnxruntime
from sklearn.datasets import load_sample_images

from keras_rectifiers_export import to_onnx

temple, flower = load_sample_images().images
model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")

any_size = keras.InputSpec(shape=(None, None, None, 3), dtype="uint8", name="photos")
print(to_onnx(model, "resnet18.onnx", sample=temple[None], input_signature=[any_size]))

session = onnxruntime.InferenceSession("resnet18.onnx")
for photo in (temple, flower, flower[60:380, 150:450], temple[::3, ::3]):
    (scores,) = session.run(None, {"photos": photo[None]})
    expected = model.predict(photo[None], verbose=0)
    print(f"onnxruntime {scores.argmax()}  Keras {expected.argmax()}  {photo.shape}")
