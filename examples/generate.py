"""Export a chat model with a cache, and generate text with onnxruntime and `tokenizers` alone.

    python generate.py export    # Needs the `hub` extra, and downloads 270 MB.
    python generate.py "What is a river?"

The model is Hugging Face's SmolLM2-135M-Instruct.
"""

import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

PRESET = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def export():
    import keras_hub

    from keras_rectifiers_export import to_onnx

    model = keras_hub.models.CausalLM.from_preset(PRESET, dtype="float32")
    print(to_onnx(model, "smollm.onnx", cache=True))
    return model


def prompt_for(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def generate(prompt, most=40):
    """The likeliest next token, again and again."""
    tokenizer = Tokenizer.from_file("smollm.tokenizer.json")
    session = onnxruntime.InferenceSession("smollm.onnx")
    cache = session.get_inputs()[1:]
    past = [np.zeros((1, x.shape[1], 0, x.shape[3]), "float32") for x in cache]
    ids, answer = tokenizer.encode(prompt).ids, []
    while len(answer) < most:
        feed = {x.name: array for x, array in zip(cache, past, strict=True)}
        logits, *past = session.run(None, {"input_ids": np.array([ids], "int64"), **feed})
        ids = [int(logits.argmax())]
        if ids == [tokenizer.token_to_id("<|im_end|>")]:
            break
        answer += ids
    return answer, tokenizer.decode(answer)


if __name__ == "__main__":
    if sys.argv[1:] == ["export"]:
        export()
    else:
        print(generate(prompt_for(" ".join(sys.argv[1:]) or "What is a river?"))[1])
