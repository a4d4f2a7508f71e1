"""The mean of several networks' probabilities, as a stream of rows on the scan's grid."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from medtrain.imaging.grid import Box
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import GridMapping, ProbabilityRows, rows_in_a_piece


@dataclass(frozen=True)
class Member:
    """One network's part in segmenting one scan."""

    plan: Plan
    mapping: GridMapping
    rows_of: ProbabilityRows
    """For a model from nnU-Net it gives logits, which become probabilities only on the scan's grid."""
    device: torch.device


def leading_plan(plans: Sequence[Plan]) -> Plan:
    """The plan whose outputs the mean has. Sigmoid outputs follow from softmax ones, but not the other way round."""
    return next((plan for plan in plans if plan.activation == "sigmoid"), plans[0])


def mean_probabilities(members: Sequence[Member], box: Box, strip: slice) -> Iterator[torch.Tensor]:
    """For the columns `strip` of `box`, which is the part of the scan that any member sees."""
    leading = leading_plan([member.plan for member in members])

    def on_scan(group: Sequence[Member]) -> Iterator[torch.Tensor]:
        mapping, in_crop = group[0].mapping, partial(_mean_in_crop, group, leading)
        if mapping.crop == box:
            return in_crop(strip)
        return _padded(mapping, in_crop, box, strip, torch.from_numpy(background(leading)).to(group[0].device))

    if all(_averages_with(member, members[0]) for member in members):
        return on_scan(members)
    return _mean_rows([on_scan([member]) for member in members])


def _averages_with(one: Member, other: Member) -> bool:
    """Resizing is linear, so members that share a grid are averaged first and resized once."""
    has_logits = one.plan.nnunet or other.plan.nnunet
    return one.mapping == other.mapping and (not has_logits or one.plan == other.plan)


def _mean_in_crop(group: Sequence[Member], leading: Plan, strip: slice) -> Iterator[torch.Tensor]:
    plan, back = group[0].plan, partial(group[0].mapping.probabilities_back, strip=strip)
    if plan.nnunet:
        logits = back(lambda columns: _mean_rows([iter(each.rows_of(columns)) for each in group]))
        return _as_outputs_of(leading, plan, (activated(piece, plan) for piece in logits))
    return back(
        lambda columns: _mean_rows([_as_outputs_of(leading, each.plan, each.rows_of(columns)) for each in group])
    )


def activated(logits: torch.Tensor, plan: Plan) -> torch.Tensor:
    """The probabilities for C×X×Y×Z logits. Channels that are stored last are not moved."""
    if plan.activation == "sigmoid":
        return logits.sigmoid()
    return logits.softmax(0) if logits.stride(0) > 1 else logits.movedim(0, -1).softmax(-1).movedim(-1, 0)


def background(plan: Plan) -> np.ndarray:
    """The outputs for a voxel that the network has not seen, C×1×1×1."""
    outputs = np.zeros((plan.out_channels, 1, 1, 1), np.float32)
    outputs[0] = plan.activation == "softmax"
    return outputs


def _as_outputs_of(leading: Plan, plan: Plan, pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    if leading.activation == "softmax" or plan.output_names == leading.output_names:
        return iter(pieces)
    outputs = plan.outputs_of_structures
    return (torch.stack([piece[outputs[name]].sum(0) for name in leading.output_names]) for piece in pieces)


def _padded(
    mapping: GridMapping, in_crop: ProbabilityRows, box: Box, strip: slice, blank: torch.Tensor
) -> Iterator[torch.Tensor]:
    """`in_crop` for a strip of a `box` that reaches beyond the mapping's crop."""
    x, y, z = (slice(own.start - at.start, own.stop - at.start) for own, at in zip(mapping.crop, box, strict=True))
    height, width, depth = box[0].stop - box[0].start, strip.stop - strip.start, box[2].stop - box[2].start

    def blank_rows(count: int) -> Iterator[torch.Tensor]:
        at_once = rows_in_a_piece(len(blank) * width * depth)
        return (blank.expand(-1, min(at_once, count - done), width, depth) for done in range(0, count, at_once))

    first, last = max(strip.start, y.start), min(strip.stop, y.stop)
    if first >= last:
        yield from blank_rows(height)
        return
    yield from blank_rows(x.start)
    for piece in in_crop(slice(first - y.start, last - y.start)):
        padded = blank.repeat(1, piece.shape[1], width, depth)
        padded[:, :, first - strip.start : last - strip.start, z] = piece
        yield padded
    yield from blank_rows(height - x.stop)


def _mean_rows(streams: Sequence[Iterator[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """The mean of streams of the same rows, which may come in pieces of different lengths."""
    pieces: list[Any] = [next(stream) for stream in streams]
    while pieces[0] is not None:
        rows = min(piece.shape[1] for piece in pieces)
        first, *others = (piece[:, :rows] for piece in pieces)
        yield sum(others, start=first) / len(pieces) if others else first
        pieces = [
            piece[:, rows:] if piece.shape[1] > rows else next(stream, None)
            for piece, stream in zip(pieces, streams, strict=True)
        ]
