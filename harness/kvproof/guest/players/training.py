"""Plays a training scenario."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, cast

from kvproof.guest import recipes
from kvproof.guest.contract import ContractError, Unobservable
from kvproof.guest.players.optional import FullTrainer
from kvproof.guest.players.session import Session, as_array
from kvproof.guest.protocol import observations
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import Die
from kvproof.guest.workload import FOREIGN_OFFSET, Dataset, Setup, Window, make_batch

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held
    from kvproof.guest.recipes import Array
    from kvproof.guest.workload import Saw

_NO_BATCH = ops.Batch(())


def _as_part(part: object, source: str) -> observations.Part:
    if not isinstance(part, observations.Part):
        raise ContractError(f"{source} gave a list with a {type(part).__name__}, and each item must be a Part")
    values, offsets, shape = as_array(part.values, source), list(map(int, part.offsets)), list(map(int, part.shape))
    if values.ndim != len(offsets) or len(offsets) not in (1, len(shape)):
        raise ContractError(f"{source} gave a Part of {values.ndim} axes, with offsets {offsets} into shape {shape}")
    return observations.Part(values, offsets, shape)


def _as_held(held: object, source: str) -> Held:
    if isinstance(held, observations.Part):
        return [_as_part(held, source)]
    return [_as_part(part, source) for part in held] if isinstance(held, list) else as_array(held, source)


class _Player:
    def __init__(self, session: Session, scenario: ops.TrainingScenario) -> None:
        self._session, self._scenario, self._world = session, scenario, session.world
        first, layout = self._world.rank * self._world.devices, self._world.layout
        self._replicas = [layout.replica(first + device) for device in range(self._world.devices)]
        self._windows = [
            window for each in scenario.operations if isinstance(each, ops.Train) for window in each.windows
        ]
        self._last_window: Window | None = None
        self._built: FullTrainer | None = None

    @property
    def trainer(self) -> FullTrainer:
        assert self._built is not None
        return self._built

    def _starts(self, replica: int, *, foreign: bool) -> dict[str, Array]:
        offset = (replica if self._scenario.distinct_starts else 0) + (FOREIGN_OFFSET if foreign else 0)
        return {each.name: recipes.make(each.start) + offset for each in self._scenario.parameters if not each.tied_to}

    def build(self, *, foreign: bool = False, shifted: bool = False, previous: FullTrainer | None = None) -> None:
        scenario, windows = self._scenario, self._windows
        operations = [each.fit if isinstance(each, ops.Refit) else each for each in scenario.operations]
        fits = [each for each in operations if isinstance(each, ops.Fit)]
        fitted = fits[0].batch_size if fits else 1
        setup = Setup(
            parameters=scenario.parameters,
            starts=[self._starts(replica, foreign=foreign) for replica in self._replicas],
            optimizer=scenario.optimizer,
            dtype=scenario.dtype,
            update_on_kvstore=scenario.update_on_kvstore,
            clip_norm=scenario.clip_norm,
            skip_nonfinite=scenario.skip_nonfinite,
            multi_precision=scenario.multi_precision,
            compression=scenario.compression,
            tuning=scenario.tuning,
            wait=scenario.wait,
            capitals=scenario.capitals,
            samples=len(self._samples(windows[0])) if windows else fitted * self._world.replicas,
            accumulates=any(len(window) > 1 for window in windows) or any(fit.accumulation > 1 for fit in fits),
            leaves_unused=any(batch.unused for window in windows for batches in window for batch in batches),
            shifted=shifted,
            previous=previous,
            network=scenario.network,
        )
        assert self._session.kvstore.trainer is not None
        self._session.progress()
        self._built = cast(FullTrainer, self._session.kvstore.trainer(self._world, setup))
        self.note_whereabouts()

    def note_whereabouts(self) -> None:
        self._session.whereabouts.note(lambda: dict(enumerate(self.trainer.gpus_used())))

    def _samples(self, passes: ops.Window) -> list[int]:
        counted = self._replicas if self._session.kvstore.asynchronous else range(self._world.replicas)
        return [sample for batches in passes for replica in counted for sample in batches[replica].samples]

    def _window(self, passes: ops.Window) -> Window:
        own = [[make_batch(self._scenario, batches[replica]) for replica in self._replicas] for batches in passes]
        samples = self._samples(passes)
        self._last_window = Window(own, len(samples), recipes.terms(self._scenario, samples), self._scenario.evaluates)
        return self._last_window

    def _check_devices(self, value: object, method: str) -> None:
        if not (isinstance(value, list) and all(isinstance(each, Mapping) for each in value)):
            raise ContractError(f"{method}() returned a {type(value).__name__}, and a list of dicts is expected")
        if len(value) != self._world.devices:
            raise ContractError(f"{method}() has {len(value)} items for {self._world.devices} devices")

    def _arrays(self, method: str) -> list[dict[str, Held]]:
        value = getattr(self.trainer, method)()
        self._check_devices(value, method)
        return [{str(name): _as_held(held, f"{method}()") for name, held in each.items()} for each in value]

    def _counts(self) -> list[dict[str, int]]:
        value = self.trainer.counts()
        self._check_devices(value, "counts")
        return [{str(name): int(number) for name, number in each.items()} for each in value]

    def _report(self, quantity: str, value: float | None, step: int = 0) -> None:
        self._session.observe(observations.reported(quantity), None if value is None else float(value), step=step)

    def _observe(self, quantity: str, step: int) -> None:
        """Each quantity of a step comes from the trainer's method of that name."""
        observe = self._session.observe
        if quantity == observations.PLACEMENT:
            observe(observations.PLACEMENT, dict(self.trainer.placement()), step=step)
        elif quantity == observations.COUNTS:
            observe(observations.COUNTS, self._counts(), step=step)
        elif quantity in ("learning_rate", "norm", "loss"):
            self._report(quantity, getattr(self.trainer, quantity)(), step)
        else:
            observe(observations.arrays(quantity), self._arrays(quantity), step=step)

    def _observer(self, *only: str) -> Callable[[], None]:
        steps, quantities = count(), only or dict.fromkeys([*self._scenario.observe, "weights"])

        def done() -> None:
            step = next(steps)
            for quantity in quantities:
                self._observe(quantity, step)
            self._session.progress()

        return done

    def _read_weights(self) -> None:
        """Bring out an error that the framework has put off."""
        self.trainer.weights()

    def _train(self, operation: ops.Train) -> None:
        windows, done = [self._window(passes) for passes in operation.windows], self._observer()
        if operation.refused:
            self._session.attempt(lambda: self.trainer.train(windows, self._read_weights))
        elif not self._session.kvstore.asynchronous:
            self.trainer.train(windows, done)
        else:  # ranks take turns, so that the order of the updates is known
            self._session.meet()
            for window in windows:
                for rank in range(self._world.ranks):
                    if rank == self._world.rank:
                        self.trainer.train([window], done)
                    self._session.meet()

    def _step_again(self) -> None:
        def ask() -> None:
            try:
                self.trainer.step_again(self._last_window)
            except NotImplementedError as error:  # no call of it is legal, so no control could show up a stub
                raise Unobservable("step_again() is not implemented") from error

        self._session.attempt(ask, sound_data=True)
        self._observer("weights")()

    def _checkpoint(self, name: str) -> str:
        path = os.path.join(self._session.folder, f"checkpoint-{recipes.mix(name)}")
        os.makedirs(path, exist_ok=True)
        return path

    def _restart(self, operation: ops.Restart) -> None:
        previous = self._built
        if previous is not None:
            previous.close()
        self._session.meet()
        kept = previous if operation.same_optimizer else None
        self.build(foreign=bool(operation.checkpoint), shifted=operation.shifted, previous=kept)
        if operation.checkpoint:
            self.trainer.load(self._checkpoint(operation.checkpoint))

    def _run_out(self, operation: ops.RunOut) -> None:
        steps = range(max(map(len, operation.batches)))
        passes = [[own[step] if step < len(own) else _NO_BATCH for own in operation.batches] for step in steps]
        self.trainer.run_out([self._window([batches]) for batches in passes])
        self._observer("weights")()

    def _serve(self, fit: ops.Fit, leg: str, run: Callable[[Dataset, Saw], None]) -> None:
        served: list[observations.ServedBatch] = []

        def saw(epoch: int, device: int, samples: Sequence[int]) -> None:
            served.append(observations.ServedBatch(int(epoch), self._replicas[device], list(map(int, samples))))

        sizes = (fit.samples, fit.batch_size, fit.epochs, fit.accumulation)
        run(Dataset(*sizes, fit.shuffle, fit.drop_last, self._scenario), saw)
        self._session.observe(observations.served(leg), served)
        self._session.observe(observations.weights_after(leg), self._arrays("weights"))

    def _refit(self, operation: ops.Refit) -> None:
        path, fit = self._checkpoint("refit"), operation.fit
        self._serve(fit, "served", lambda dataset, saw: self.trainer.fit_and_save(dataset, saw, operation.after, path))
        self.trainer.close()
        self._session.meet()
        self.build(foreign=True)
        self._serve(fit, "resumed", lambda dataset, saw: self.trainer.fit_from(dataset, saw, path))

    def _evaluate(self, operation: ops.Evaluate) -> None:
        dataset = Dataset(operation.samples, operation.batch_size, 1, 1, False, False, self._scenario)
        self._report("metric", self.trainer.evaluate(dataset))

    def perform(self, operation: ops.TrainingOperation) -> None:
        if isinstance(operation, ops.Train):
            self._train(operation)
        elif isinstance(operation, ops.StepAgain):
            self._step_again()
        elif isinstance(operation, ops.SetLearningRate):
            self.trainer.set_learning_rate(operation.value)
        elif isinstance(operation, ops.SetWeights):
            self.trainer.set_weights(operation.name, recipes.make(operation.recipe))
        elif isinstance(operation, ops.Save):
            self.trainer.save(self._checkpoint(operation.name))
        elif isinstance(operation, ops.Restart):
            self._restart(operation)
        elif isinstance(operation, ops.RunOut):
            self._run_out(operation)
        elif isinstance(operation, ops.Fit):
            self._serve(operation, "served", lambda dataset, saw: self.trainer.fit(dataset, saw, self._observer()))
        elif isinstance(operation, ops.Refit):
            self._refit(operation)
        elif isinstance(operation, ops.Evaluate):
            self._evaluate(operation)
        else:
            self._session.perform(operation)

    def be_refused(self) -> None:
        self.build()
        self.trainer.train([self._window(self._windows[0])], self._read_weights)


def play(session: Session, scenario: ops.TrainingScenario) -> None:
    player = _Player(session, scenario)
    if scenario.refused:
        session.attempt(player.be_refused)
        return
    try:
        _play_through(session, scenario, player)
    except Exception as error:
        if scenario.refusable:
            session.note_refusal(error)
        raise  # its peers may be waiting for it, so even a refusal ends the world


def _play_through(session: Session, scenario: ops.TrainingScenario, player: _Player) -> None:
    if not isinstance(scenario.operations[0], ops.Restart):
        player.build()
    for session.operation, operation in enumerate(scenario.operations):
        session.progress()
        player.perform(operation)
        if not session.lost_a_peer:
            player.note_whereabouts()
    session.operation = len(scenario.operations)
    if not any(isinstance(operation, Die) for operation in scenario.operations):
        session.progress()
        player.trainer.close()
