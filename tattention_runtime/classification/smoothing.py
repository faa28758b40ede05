"""Viterbi's algorithm with one cost for any change of state, which can also decide after a fixed lag."""

import numpy as np

LOYALTY = 0.5  # as a share of the cost: a forced decision keeps the last state unless another leads by this much


class Smoother:
    """Chooses a state for each step, so that their evidence, less the `cost` of each change, has the greatest sum."""

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self._totals = np.zeros(0)  # [states]: how far the best path to each is behind the best of all
        self._before: list[np.ndarray] = []  # for each undecided step, [states]: the state before it on that path
        self._last = -1  # the last decision

    def add(self, evidence: np.ndarray, may_begin: np.ndarray | bool = True) -> None:
        """Takes a step's evidence for each state. A path can only change to the states that `may_begin` there."""
        totals = self._totals if len(self._totals) else np.where(may_begin, np.zeros(len(evidence)), -np.inf)
        stays = np.isfinite(totals)
        self._before.append(np.where(stays, np.arange(len(totals)), totals.argmax()))
        totals = np.where(stays, totals, np.where(may_begin, -self.cost, -np.inf)) + evidence
        totals -= totals.max()
        self._totals = np.where(totals >= -self.cost, totals, -np.inf)  # changing from the best beats the others

    def decide(self, lag: int) -> list[int]:
        """Returns the states of the next steps: those that no evidence can change any more, or that are `lag` old."""
        ends = np.flatnonzero(np.isfinite(self._totals))
        totals, decided = self._totals[ends], list[int]()
        for states in self._paths_to(ends):
            if len(self._before) - len(decided) <= lag and (states != states[0]).any():
                break
            self._last = int(states[(totals + LOYALTY * self.cost * (states == self._last)).argmax()])
            decided.append(self._last)
        del self._before[: len(decided)]
        return decided

    def finish(self) -> list[int]:
        """Returns the states of all remaining steps, and starts afresh."""
        decided = [int(state) for state in self._paths_to(self._totals.argmax())] if self._before else []
        self._totals, self._before, self._last = np.zeros(0), [], -1
        return decided

    def _paths_to(self, ends: np.ndarray | np.intp) -> list[np.ndarray]:
        """Returns for each undecided step the states that the best paths to these `ends` have there."""
        steps, states = [], np.asarray(ends)
        for before in reversed(self._before):
            steps.append(states)
            states = before[states]
        return steps[::-1]
