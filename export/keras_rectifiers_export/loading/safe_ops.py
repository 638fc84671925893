"""The ops of TensorFlow that are known to compute and do nothing else."""

import functools
import re

import tensorflow as tf

# TensorFlow keeps its ops in families, with a generated module for each.
_FAMILIES = set(
    "array audio bitwise candidate_sampling count ctc cudnn_rnn image linalg list lookup manip "
    "math nn optional parsing ragged_array ragged_conversion ragged_math random resource_variable "
    "rnn set sparse special_math spectral state stateful_random stateless_random "
    "stateless_random_v2 string training".split()
)
# From the families that also hold ops with effects.
_OTHERS = re.compile(
    r"(Stateless)?(Case|If|While)|(Stateful)?PartitionedCall|FakeParam|ToBool|NoOp|ControlTrigger"
    r"|(Ref)?(Enter|Exit|Merge|NextIteration|Switch)|LoopCond|Assert|Print|PrintV2"
    r"|TensorArray\w*|Stack(Close|Pop|Push)?(V2)?|(Parallel)?Dynamic(Partition|Stitch)"
    r"|XlaDynamicUpdateSlice"
)
_NAMES_A_PLACE = re.compile("file|path|prefix|memory_region|url|address")

# These read a file. The number is that of the input with its name.
READERS = {"InitializeTableFromTextFile": 1, "InitializeTableFromTextFileV2": 1}
READERS |= {"Restore": 0, "RestoreSlice": 0, "RestoreV2": 0}


@functools.cache
def only_computes(op_type: str) -> bool:
    if _OTHERS.fullmatch(op_type):
        return True
    module = getattr(getattr(tf.raw_ops, op_type, None), "__module__", None) or ""
    family = re.sub(r"^tensorflow\.python\.ops\.gen_|_ops", "", module)
    if family not in _FAMILIES:
        return False
    definition = tf.Graph().op_def_for_type(op_type)
    return not any(_NAMES_A_PLACE.search(x.name) for x in (*definition.input_arg, *definition.attr))
