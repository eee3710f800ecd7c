"""Measures many small changes of an activation in few passes, by testing them in pools.

Most edges move the residual so little that the rest of the model responds linearly, to within the
rounding of a pass. The gradient then gives their effect, and with less rounding than a pass has.
That is never assumed. Every change is run at its full size, alone or added to a few others. If the
pool's effect is the sum of its members' linear ones, they keep those. If not, each is run alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from steelyard.core.progress import Advance

RunPools = Callable[[Tensor], Tensor]
"""Measures the effect [pools] of the changes numbered in [pools, members]. -1 is no change."""

Tolerance = tuple[float, float]
"""The least and the most that a pool's effect may be above the sum of its members' linear ones."""

_LEAST_POOLS, _ROUNDS, _MOST_MEMBERS = 32, 40, 16
# Pools grow while this share of a round is linear, and shrink when less than that share is.
_GROW_FROM, _SHRINK_BELOW = 0.9, 0.75


def pooled_effects(
    sizes: Tensor,
    linear: Tensor,
    tolerance: Tolerance,
    run: RunPools,
    at_once: int,
    advance: Advance,
) -> Tensor:
    """Measure the effect [changes] of each change alone. All tensors are on the CPU.

    Args:
        sizes: the squared length of each change. It only decides which changes share a pool.
        linear: the effect of each change by the gradient.
        at_once: so many pools take about as long to run as one does.
    """
    effects = linear.clone()
    waiting, unsettled = sizes.argsort(descending=True, stable=True), []
    n_pools, room = max(_LEAST_POOLS, at_once, len(sizes) // _ROUNDS), 0.0
    while len(waiting):
        fitting = int((sizes[waiting].cumsum(0) <= room * n_pools).sum())
        n = min(max(fitting, n_pools), n_pools * _MOST_MEMBERS, len(waiting))
        # Dealt like cards, so that changes of one size, which might cancel, go to different pools.
        hands = waiting[:n].split(min(n, n_pools))
        pools = torch.nn.utils.rnn.pad_sequence(list(hands), padding_value=-1)
        is_member, waiting = pools >= 0, waiting[n:]
        measured = run(pools)
        missed = measured - linear[pools].where(is_member, 0).sum(1)
        is_linear = (tolerance[0] <= missed) & (missed <= tolerance[1])
        is_alone = is_member.sum(1) == 1
        effects[pools[is_alone, 0]] = measured[is_alone]
        unsettled.append(pools[is_member & (~is_linear & ~is_alone)[:, None]])
        advance((n - len(unsettled[-1])) / len(sizes))

        share, typical = is_linear.double().mean(), (sizes[pools] * is_member).sum(1).median()
        if share >= _GROW_FROM:
            room = max(room, 1.5 * float(typical))
        elif share < _SHRINK_BELOW:
            room = min(room, float(typical)) / 2
    for alone in filter(len, torch.cat(unsettled).split(4 * n_pools)):
        effects[alone] = run(alone[:, None])
        advance(len(alone) / len(sizes))
    return effects
