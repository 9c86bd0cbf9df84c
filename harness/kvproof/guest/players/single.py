"""Plays the scenarios that make one observation: a stock model's update, and a setting."""

from __future__ import annotations

from typing import Any

from kvproof.guest.contract import ContractError, Unobservable
from kvproof.guest.players.session import Session, as_array, summarise


def _outcome(result: tuple[dict[str, Any], float], source: str) -> dict[str, Any]:
    gradients, loss = result
    return {"gradients": {name: as_array(each, source) for name, each in gradients.items()}, "loss": float(loss)}


def play_stock(session: Session, scenario: Any) -> None:
    assert session.kvstore.stock is not None
    session.operation = 0
    stock = session.kvstore.stock(session.world, scenario)
    if session.world.rank == 0:
        for dtype in ("float64", "float32"):
            try:
                plain = stock.plain(dtype)
            except Unobservable:
                raise
            except Exception as error:  # with nothing to compare with, this says nothing of the target
                raise ContractError(f"plain() raised {summarise(error)}") from error
            session.observe(dtype, _outcome(plain, "plain()"))
    session.progress()
    session.observe("update", _outcome(stock.update(), "update()"))


def play_setting(session: Session, scenario: Any) -> None:
    driver: Any = session.driver
    session.operation = 0
    single, here = driver.setting(session.world, scenario.name)
    session.observe("setting", [single, here])
