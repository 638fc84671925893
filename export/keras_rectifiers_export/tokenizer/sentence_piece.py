"""A SentencePiece model, of the unigram or the byte-pair kind."""

from collections.abc import Iterator, Mapping
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers.normalizers import Normalizer

from ..aliases import Layer

_SPACE = "▁"


def convert(source: Layer) -> Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto.FromString(source.proto)
    spec, kinds = proto.trainer_spec, proto.SentencePiece
    if spec.model_type == spec.UNIGRAM:
        tokenizer = Tokenizer(_unigram(proto))
    elif spec.model_type == spec.BPE:
        ids = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        scores = {x.piece: x.score for x in proto.pieces if x.type == kinds.NORMAL}
        unknown = next(x.piece for x in proto.pieces if x.type == kinds.UNKNOWN)
        settings = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": spec.byte_fallback}
        tokenizer = Tokenizer(models.BPE(ids, _merges(scores), **settings))
    else:
        raise NotImplementedError("its SentencePiece model is of whole words or single characters")
    tokenizer.normalizer = normalizers.Sequence(list(_steps(proto.normalizer_spec)))
    if spec.model_type == spec.BPE:
        whole = (x.piece for x in proto.pieces if x.type == kinds.USER_DEFINED)
        tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in whole])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = decoders.Strip(" ", int(proto.normalizer_spec.add_dummy_prefix))
    tokenizer.decoder = decoders.Sequence([*steps, strip])
    return tokenizer


def _unigram(proto: Any) -> models.Unigram:
    kinds, pieces = proto.SentencePiece, []
    best = max(x.score for x in proto.pieces if x.type == kinds.NORMAL)
    for x in proto.pieces:
        if x.type == kinds.USER_DEFINED:  # SentencePiece makes sure that these are chosen.
            pieces.append((x.piece, len(x.piece) * max(best, 0) - 0.1))
        elif x.type in (kinds.NORMAL, kinds.BYTE):
            pieces.append((x.piece, x.score))
        else:  # It never finds "<s>" in a text, and no space is left there to match this.
            pieces.append((f"{x.piece} ", 0.0))
    unknown = next(number for number, x in enumerate(proto.pieces) if x.type == kinds.UNKNOWN)
    return models.Unigram(pieces, unknown, proto.trainer_spec.byte_fallback)


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that gives the piece with the best score."""
    ranked = sorted(scores, key=lambda piece: -scores[piece])
    pairs = ((piece[:at], piece[at:]) for piece in ranked for at in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in scores and right in scores]


def _steps(spec: Any) -> Iterator[Normalizer]:
    if spec.precompiled_charsmap:
        yield normalizers.Precompiled(spec.precompiled_charsmap)
    if spec.remove_extra_whitespaces:
        yield normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), "")
    if spec.add_dummy_prefix:
        yield normalizers.Prepend(_SPACE)
    yield normalizers.Replace(" ", _SPACE)
