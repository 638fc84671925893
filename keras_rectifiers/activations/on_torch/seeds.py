"""RReLU's seeds on PyTorch, which have to repeat when a checkpoint runs a forward pass again.

A checkpoint restores PyTorch's own generator, and no state of Keras's. So each call draws a ticket
from that generator, and a call that draws the same one in a backward pass gets the same seed.
"""

from collections import OrderedDict
from typing import Any

import keras
import torch

from ..tensors import Tensor
from .recompute import is_eager

_MOST_TICKETS = 2**16  # Calls of RReLU between a forward pass and its backward pass.

_states: OrderedDict[tuple[int, int], list[int]] = OrderedDict()


def next_state(seed: Any) -> Tensor:
    if seed is None:
        return torch.randint(2**31, (2,))
    if not isinstance(seed, keras.random.SeedGenerator):
        return torch.tensor([seed, 0]) if isinstance(seed, int) else seed
    if not is_eager():
        return _advance(seed)
    ticket = id(seed), int(torch.randint(2**62, (), device="cpu"))
    is_in_a_backward_pass = torch._C._current_graph_task_id() != -1
    if is_in_a_backward_pass and ticket in _states:
        return torch.tensor(_states[ticket])
    state = _advance(seed)
    _states[ticket] = state.tolist()
    _states.move_to_end(ticket)
    if len(_states) > _MOST_TICKETS:
        _states.popitem(last=False)
    return state


def _advance(generator: Any) -> Tensor:
    state = generator.state.value.clone()  # Its own `next` breaks a compiled graph.
    generator.state.assign(state + torch.arange(2, dtype=state.dtype, device=state.device))
    return state
