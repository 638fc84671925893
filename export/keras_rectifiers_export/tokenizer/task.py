"""Making a text task's tokenizer, and holding it to the ids that the preprocessor gives."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from tokenizers import Tokenizer, processors

from ..aliases import Layer
from ..errors import ExportError, gist
from . import sentence_piece, texts, word_piece

Features = dict[str, np.ndarray]

FIELDS = {"token_ids": "ids", "padding_mask": "attention_mask", "segment_ids": "type_ids"}
_BATCH = 256


class Converted(NamedTuple):
    """
    Attributes:
        json: The contents of the file.
        features: What the preprocessor makes of the sample, if there is one.
    """

    json: str
    fields: dict[str, str]
    features: Features | None
    notes: list[str]


def convert(
    preprocessor: Layer, inputs: Sequence[str], sample: Sequence[str] | None, pads: bool
) -> Converted:
    """`inputs` are the names of the model's. Without `pads`, a text keeps its own length."""
    try:
        return _convert(preprocessor, inputs, sample, pads)
    except NotImplementedError as reason:
        raise ExportError(
            f"The preprocessor {preprocessor.name!r} has no form in the `tokenizers` library: "
            f"{reason}. Prepare the text before the file: pass sample=model.preprocessor(texts), "
            "and the file starts at the token ids."
        ) from reason


def _convert(
    preprocessor: Layer, inputs: Sequence[str], sample: Sequence[str] | None, pads: bool
) -> Converted:
    if others := sorted(set(inputs) - set(FIELDS)):
        raise NotImplementedError(f"the model also takes {', '.join(others)}")
    source, prepare, notes = preprocessor.tokenizer, _preparing(preprocessor, inputs), []
    blank = prepare([""])
    tokenizer, length = _plain(source), blank["token_ids"].shape[1]
    takes_pairs = _add_special_tokens(tokenizer, prepare)
    tokenizer.enable_truncation(length)
    pad, side = source.pad_token_id, "left" if _is_padded_in_front(prepare) else "right"
    tokenizer.enable_padding(
        direction=side, pad_id=pad, pad_token=tokenizer.id_to_token(pad) or "", length=length
    )
    tokenizer = Tokenizer.from_str(tokenizer.to_str())  # As a server will have it.
    trials = texts.generated([x for x in source.special_tokens if x], length)
    if _compare(tokenizer, trials, prepare(trials), pad):
        notes.append(
            "Where a text itself holds the padding token, the preprocessor masks it, and "
            f"attention_mask doesn't. `ids != {pad}` is the preprocessor's mask for every text."
        )
    if takes_pairs:
        pairs = (["one, two", "", "a b"], ["three", "four five", ""])
        _compare(tokenizer, list(zip(*pairs, strict=True)), prepare(pairs), pad)
    features = None
    if sample is not None:
        batches = [list(sample[i : i + _BATCH]) for i in range(0, len(sample), _BATCH)]
        parts = list(map(prepare, batches))
        features = {name: np.concatenate([part[name] for part in parts]) for name in inputs}
        _compare(tokenizer, list(sample), features, pad)
    if hasattr(preprocessor, "generate_preprocess"):
        notes.append("The tokenizer prepares a prompt as `generate` does, with no end token.")
    if not pads:
        tokenizer.no_padding()
    count = len(trials) + len(sample or ())
    notes.append(f"The tokenizer gives the preprocessor's ids on {count:,} texts.")
    return Converted(tokenizer.to_str(), {name: FIELDS[name] for name in inputs}, features, notes)


def _preparing(preprocessor: Layer, inputs: Sequence[str]) -> Callable[[Any], Features]:
    call: Any = getattr(preprocessor, "generate_preprocess", preprocessor)

    def prepare(batch: Any) -> Features:
        try:
            features, _, _ = keras.utils.unpack_x_y_sample_weight(call(batch))
            return {name: np.asarray(features[name]).astype("int32") for name in inputs}
        except Exception as error:
            raise NotImplementedError(f"it fails on a batch of texts ({gist(error)})") from error

    return prepare


def _plain(source: Layer) -> Tokenizer:
    """Without special tokens, padding and truncation."""
    kinds = {cls.__name__ for cls in type(source).__mro__}
    if "WordPieceTokenizer" in kinds:
        return word_piece.convert(source)
    if "SentencePieceTokenizer" in kinds:
        return sentence_piece.convert(source)
    # A byte-pair tokenizer is built on the library, and holds one once it has run.
    if own := next((x for x in vars(source).values() if isinstance(x, Tokenizer)), None):
        return Tokenizer.from_str(own.to_str())
    raise NotImplementedError(
        f"{type(source).__name__} isn't WordPiece, byte-pair or SentencePiece"
    )


def _real(features: Features, name: str = "token_ids") -> list[int]:
    """The first row, without its padding."""
    ids = features["token_ids"][0]
    mask = features["padding_mask"][0] if "padding_mask" in features else ids != ids[-1]
    return features.get(name, 0 * features["token_ids"])[0][mask.astype(bool)].tolist()


def _is_padded_in_front(prepare: Callable[[Any], Features]) -> bool:
    return not prepare(["a"]).get("padding_mask", np.ones((1, 1)))[0, 0]


def _add_special_tokens(tokenizer: Tokenizer, prepare: Callable[[Any], Features]) -> bool:
    """Those that the preprocessor is seen to put around a text. Gives whether it takes pairs."""
    words = {"A": tokenizer.encode("a").ids, "B": tokenizer.encode("b").ids}

    def template(features: Features, slots: str) -> list[str]:
        ids, segments, pieces, at = _real(features), _real(features, "segment_ids"), [], 0
        while at < len(ids):
            is_text = slots and ids[at : at + len(words[slots[0]])] == words[slots[0]]
            pieces.append(f"{'$' + slots[0] if is_text else f'<{ids[at]}>'}:{segments[at]}")
            at, slots = (at + len(words[slots[0]]), slots[1:]) if is_text else (at + 1, slots)
            if not is_text:
                special.add(ids[at - 1])
        if slots:
            raise NotImplementedError("its ids for a single letter aren't those of its tokenizer")
        return pieces

    special: set[int] = set()
    single = template(prepare(["a"]), "A")
    try:
        pair = template(prepare((["a"], ["b"])), "AB")
    except NotImplementedError:
        pair = None
    tokens = [
        {"id": f"<{n}>", "ids": [n], "tokens": [tokenizer.id_to_token(n) or ""]}
        for n in sorted(special)
    ]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, tokens)
    return pair is not None


def _compare(
    tokenizer: Tokenizer, batch: list[Any], expected: Mapping[str, np.ndarray], pad: int
) -> bool:
    """Gives whether the preprocessor masks a padding token that a text holds."""
    masks_its_own = False
    rows = itertools.product(enumerate(tokenizer.encode_batch(batch)), expected)
    for (row, encoding), name in rows:
        ours, theirs = expected[name][row].tolist(), getattr(encoding, FIELDS[name])
        if ours != theirs and name == "padding_mask" and ours == [n != pad for n in encoding.ids]:
            masks_its_own = True
        elif ours != theirs:
            at = next(i for i, (a, b) in enumerate(itertools.zip_longest(ours, theirs)) if a != b)
            raise NotImplementedError(
                f"for {str(batch[row])[:80]!r}, it gives the {name} {ours[at : at + 4]} from "
                f"position {at} on, and the library {theirs[at : at + 4]}"
            )
    return masks_its_own
