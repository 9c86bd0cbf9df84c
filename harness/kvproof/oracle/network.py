"""A network's forward and backward pass on one device, with each position of each text as a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvproof.guest.protocol.training_scenario import IGNORED, NORM_EPSILON, Network
from kvproof.oracle.error_bounds import Ball, contract, total

# From the gradient of a layer's output to that of its input, and those of its weights.
_Backward = Callable[[Ball], tuple[Ball, Sequence[Ball]]]
_Applied = tuple[Ball, _Backward]


@dataclass(frozen=True)
class _Rows:
    texts: Mapping[str, NDArray[Any]]
    bits: int
    devices: int  # a sum may be spread over so many
    padding: int | None

    def exact(self, values: NDArray[np.generic] | float) -> Ball:
        return Ball.of(values, self.bits)

    def one_hot(self, name: str, classes: int) -> Ball:
        return self.exact(self.texts[name][:, np.newaxis] == np.arange(classes))

    def summed(self, formula: str, terms: Ball) -> Ball:
        return contract(formula.replace("->", ",->"), terms, self.exact(1.0))

    def added(self, *terms: Ball) -> Ball:
        """A system may give each device a fraction of a term, and add the fractions up again."""
        return total([term if term.unit is not None else term.inexact(self.devices + 2) for term in terms])


def _embedding(rows: _Rows, x: Ball, table: Ball) -> _Applied:
    tokens = rows.one_hot("tokens", len(table.mid))
    trained = rows.exact(tokens.mid * (np.arange(len(table.mid)) != rows.padding))
    return contract("nv,vw->nw", tokens, table), lambda dy: (dy, [contract("nv,nw->vw", trained, dy)])


def _gain(rows: _Rows, x: Ball, gain: Ball) -> _Applied:
    return x * gain, lambda dy: (dy * gain, [contract("nw,nw->w", x, dy)])


def _norm(rows: _Rows, x: Ball, gain: Ball) -> _Applied:
    width = len(gain.mid)
    root = (contract("nw,nw->n", x, x) / width + NORM_EPSILON).sqrt()
    scale = (rows.exact(1.0) / root).inexact(4)
    normed = contract("nw,n->nw", x, scale)

    def backward(dy: Ball) -> tuple[Ball, Sequence[Ball]]:
        gained = dy * gain
        along = contract("nw,n->nw", normed, contract("nw,nw->n", gained, normed) / width)
        return contract("nw,n->nw", gained - along, scale), [contract("nw,nw->w", normed, dy)]

    return normed * gain, backward


def _layer_norm(rows: _Rows, x: Ball, gain: Ball, bias: Ball) -> _Applied:
    """A kernel may take the mean out after it multiplies, so the bound follows a row's size, and not its spread's."""
    width = len(gain.mid)

    def centred(values: Ball) -> Ball:
        mean = contract("n,w->nw", rows.summed("nw->n", values) / width, rows.exact(np.ones(width)))
        return values.inexact(4) - mean.inexact(4)

    normed, back = _norm(rows, centred(x), gain)

    def backward(dy: Ball) -> tuple[Ball, Sequence[Ball]]:
        dx, (of_gain,) = back(dy)
        return centred(dx), [of_gain, rows.summed("nw->w", dy)]

    return rows.added(normed, bias), backward


def _mlp(rows: _Rows, x: Ball, column: Ball, column_bias: Ball, row: Ball, row_bias: Ball) -> _Applied:
    before = rows.added(contract("nw,hw->nh", x, column), column_bias)
    slope = before.step()
    hidden = before.maximum(0.0)

    def backward(dy: Ball) -> tuple[Ball, Sequence[Ball]]:
        dh = contract("nw,wh->nh", dy, row) * slope
        of_column = [contract("nh,nw->hw", dh, x), rows.summed("nh->h", dh)]
        of_row = [contract("nw,nh->wh", dy, hidden), rows.summed("nw->w", dy)]
        return rows.added(dy, contract("nh,hw->nw", dh, column)), [*of_column, *of_row]

    return rows.added(x, contract("nh,wh->nw", hidden, row), row_bias), backward


def _experts(rows: _Rows, x: Ball, experts: Ball) -> _Applied:
    routes = rows.one_hot("routes", len(experts.mid))
    sent, own = contract("ne,nw->new", routes, x), contract("ne,eow->now", routes, experts)

    def backward(dy: Ball) -> tuple[Ball, Sequence[Ball]]:
        return rows.added(dy, contract("no,now->nw", dy, own)), [contract("no,new->eow", dy, sent)]

    return rows.added(x, contract("nw,now->no", x, own)), backward


def _counter(rows: _Rows, x: Ball, buffer: Ball) -> _Applied:
    return x, lambda dy: (dy, [buffer * 0.0])


def _head(rows: _Rows, x: Ball, table: Ball) -> _Applied:
    return contract("nw,vw->nv", x, table), lambda dy: (
        contract("nv,vw->nw", dy, table),
        [contract("nv,nw->vw", dy, x)],
    )


_LAYERS: dict[str, Callable[..., _Applied]] = {
    "embedding": _embedding,
    "gain": _gain,
    "norm": _norm,
    "layer_norm": _layer_norm,
    "mlp": _mlp,
    "experts": _experts,
    "counter": _counter,
    "head": _head,
}


def _losses(rows: _Rows, form: str, outputs: Ball) -> tuple[Ball, Ball]:
    """Return each row's loss, and its gradient."""
    vocabulary, targets = outputs.mid.shape[1], rows.exact(rows.texts["targets"])
    if form == "linear":
        return contract("nv,nv->n", outputs, targets), targets
    if form in ("mse", "huber"):
        distance = outputs - targets
        slope = distance * 2.0 if form == "mse" else distance.minimum(1.0).maximum(-1.0)
        factor = distance * 0.5 if form == "mse" else distance - slope * 0.5
        return contract("nv,nv->n", slope, factor) / vocabulary, slope / vocabulary
    if form == "cross_entropy":
        targets = -rows.one_hot("labels", vocabulary)
    ones, top = rows.exact(np.ones(vocabulary)), rows.exact(outputs.mid.max(axis=1, keepdims=True))
    logs = outputs - (top + contract("n,v->nv", rows.summed("nv->n", (outputs - top).exp()).log(), ones))
    return contract("nv,nv->n", logs, targets), targets - contract(
        "nv,n->nv", logs.exp(), rows.summed("nv->n", targets)
    )


def gradients(
    network: Network,
    weights: Mapping[str, Ball],
    texts: Mapping[str, NDArray[Any]],
    shares: Sequence[float],
    *,
    devices: int,
    exact: bool,
) -> tuple[dict[str, Ball], Ball]:
    """Return the gradient of the mean loss for each use of a weight, and that loss.

    `shares` says how much each text counts. Unless `exact`, a system divides by numbers that round.
    """
    flat = {name: values.reshape(-1, *values.shape[2:]) for name, values in texts.items()}
    rows = _Rows(flat, next(iter(weights.values())).bits, devices, network.padding)
    x, backwards = rows.exact(0.0), []
    for layer in network.layers:
        x, backward = _LAYERS[layer.form](rows, x, *(weights[name] for name in layer.weights))
        if layer.form == "embedding":  # leave room for the fractions of `added`
            x = Ball(x.mid, x.radius, x.bits, x.unit / devices) if exact and x.unit else x.inexact(1)
        backwards.append((layer.weights, backward))
    share = rows.exact(np.repeat(shares, network.length)) / int((flat["labels"] != IGNORED).sum())
    share = share if exact else share.inexact(6)
    losses, slopes = _losses(rows, network.loss, x)
    dy = contract("nv,n->nv", slopes, share)
    found: dict[str, Ball] = {}
    for names, backward in reversed(backwards):
        dy, own = backward(dy)
        found.update(zip(names, own, strict=True))
    return found, contract("n,n->", losses, share).inexact(6)
