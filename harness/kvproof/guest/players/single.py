"""Plays the scenarios that make one observation: a stock model's update, and a setting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from kvproof.guest.contract import ContractError, Stock, Unobservable
from kvproof.guest.players.optional import FullDriver
from kvproof.guest.players.session import Session, as_array, summarise
from kvproof.guest.protocol.observations import SETTING, SettingValues, StockUpdate, stock_update
from kvproof.guest.protocol.scenarios import Row, SettingScenario, StockScenario


def _outcome(result: tuple[Mapping[str, object], float], source: str) -> StockUpdate:
    gradients, loss = result
    return StockUpdate({name: as_array(each, source) for name, each in gradients.items()}, float(loss))


def _plain(stock: Stock, dtype: str) -> StockUpdate:
    try:
        plain = stock.plain(dtype)
    except Unobservable:
        raise
    except Exception as error:  # with nothing to compare with, this says nothing of the target
        raise ContractError(f"plain() raised {summarise(error)}") from error
    return _outcome(plain, "plain()")


def _shows_no_rounding(wide: StockUpdate, narrow: StockUpdate) -> bool:
    """Say whether the float32 outcome is a mere copy of the float64 one, as that of a real computation hardly is."""
    return wide.loss == narrow.loss or all(
        np.array_equal(each.astype("float32"), narrow.gradients.get(name, ())) for name, each in wide.gradients.items()
    )


def _with_other_rows(scenario: StockScenario) -> StockScenario:
    def shifted(tokens: Sequence[int]) -> list[int]:
        return [(token + 1) % scenario.vocabulary for token in tokens]

    def other(row: Row) -> Row:
        return replace(row, tokens=shifted(row.tokens), rejected=shifted(row.rejected), reward=-row.reward)

    return replace(scenario, rows=[[list(map(other, batch)) for batch in batches] for batches in scenario.rows])


def play_stock(session: Session, scenario: StockScenario) -> None:
    assert session.kvstore.stock is not None
    session.operation = 0
    stock = session.kvstore.stock(session.world, scenario)
    if session.world.rank == 0:
        outcomes = {dtype: _plain(stock, dtype) for dtype in ("float64", "float32")}
        if _shows_no_rounding(outcomes["float64"], outcomes["float32"]):  # the judge sees if it is a constant
            stock.scenario = _with_other_rows(scenario)
            outcomes["other rows"] = _plain(stock, "float64")
            stock.scenario = scenario
        for name, outcome in outcomes.items():
            session.observe(stock_update(name), outcome)
    session.progress()
    session.observe(stock_update("update"), _outcome(stock.update(), "update()"))
    session.whereabouts.note(lambda: dict(enumerate(stock.gpus_used())))


def play_setting(session: Session, scenario: SettingScenario) -> None:
    driver = cast(FullDriver, session.driver)
    session.operation = 0
    single, here = driver.setting(session.world, scenario.name)
    session.observe(SETTING, SettingValues(single, here))
