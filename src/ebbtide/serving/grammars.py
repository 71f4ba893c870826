"""Has a request's grammar tried without holding up the event loop or the text threads."""

import asyncio
import contextlib

from ebbtide.serving.generation import Generation
from ebbtide.serving.memory.account import Account
from ebbtide.serving.memory.budget import HelperProcess, RequestBudget
from ebbtide.serving.memory.sizes import TRIAL_PROCESS_BYTES
from ebbtide.serving.memory.workers import Turns
from ebbtide.serving.models import ServedModel
from ebbtide.structured.checker import ALLOWANCES, TRIAL_IDLE_SECONDS, Constraint, TrialLimits

_ADVICE = "Leave out structured output"


class GrammarGate:
    """For one event loop at a time. It charges what trials take."""

    def __init__(self, budget: RequestBudget) -> None:
        self._budget = budget
        self._turns = {allowance: Turns(1) for allowance in ALLOWANCES}

    async def verify(self, generation: Generation) -> None:
        """Raises InvalidRequestError, or leaves the generation's requests fit for the engine."""
        constraint, model = generation.constraint, generation.model
        if constraint is None or model.inputs.grammars.recall(constraint):
            return
        for allowance in ALLOWANCES:
            if await self._attempt(model, constraint, allowance):
                return

    async def _attempt(
        self, model: ServedModel, constraint: Constraint, allowance: TrialLimits
    ) -> bool:
        checker, budget, turn = model.inputs.grammars, self._budget, self._turns[allowance].get()
        loop = asyncio.get_running_loop()
        await turn.acquire()
        with contextlib.ExitStack() as held:
            held.callback(turn.release)
            if checker.recall(constraint):  # the request ahead may have had the same one
                return True
            process = await self._charge_process(HelperProcess((model.name, allowance)))
            held.callback(loop.call_later, TRIAL_IDLE_SECONDS, process.close)
            wanted = min(allowance.num_bytes, budget.most_for_work // 2)
            most = await budget.reserve(ALLOWANCES[0].num_bytes, wanted, _ADVICE)
            held.callback(budget.release, most)
            trial = loop.run_in_executor(None, checker.attempt, constraint, allowance, most)
            # A trial runs on when its client leaves, so it keeps its turn and its charge.
            until_done = held.pop_all()

        def end(done: asyncio.Future[bool]) -> None:
            until_done.close()
            done.exception()  # or it would be logged, if its client has left

        trial.add_done_callback(end)
        return await asyncio.shield(trial)

    async def _charge_process(self, key: HelperProcess) -> Account:
        """It stays for a while after a trial, and so does its charge."""
        with contextlib.ExitStack() as undo:
            account = undo.enter_context(self._budget.open())
            await account.claim("trial", 0, _ADVICE, shared={key: TRIAL_PROCESS_BYTES})
            undo.pop_all()
        return account
