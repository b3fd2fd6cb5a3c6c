"""Lookahead decoding, laid out as in the stock runner.

Besides the current token, a pass carries a grid of guesses that are refined from pass to pass,
and n-grams that earlier grids produced. An n-gram counts only as far as the model agrees with it.
"""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from phi_qnn.configs.shape import Lookahead
from phi_qnn.runner.sampling import sample
from phi_qnn.runner.session import Session


class LookaheadDecoder:
    def __init__(self, settings: Lookahead, ids: Sequence[int]) -> None:
        self.settings = settings
        choose = random.Random(0).choices
        self._levels = [choose(ids[1:], k=settings.window) for _ in range(settings.ngram - 1)]
        self._pool: dict[int, deque[tuple[int, ...]]] = defaultdict(
            lambda: deque(maxlen=settings.gcap)
        )

    def step(self, session: Session, current: int, temperature: float) -> Iterator[int]:
        """One pass, and the one or more tokens that it settles."""
        width = self.settings.window
        tokens = [current, *[token for level in self._levels for token in level][1:]]
        grid = len(tokens)
        parents = [row - 1 if row < width else row - width for row in range(grid)]
        candidates = {}
        for ngram in self._pool[current]:
            candidates[len(tokens)] = ngram
            parents += [0, *range(len(tokens), len(tokens) + len(ngram) - 1)]
            tokens += ngram
        logits = session.run(tokens, parents)
        self._advance([sample(row, temperature) for row in logits[grid - width : grid]])
        rows = [0]
        for depth in range(self.settings.ngram):
            yield (token := sample(logits[rows[-1]], temperature))
            candidates = {at: n for at, n in candidates.items() if n[depth : depth + 1] == (token,)}
            if not candidates:
                break
            rows.append(min(candidates) + depth)
        session.keep(rows)

    def _advance(self, newest: list[int]) -> None:
        firsts, self._levels = self._levels[0], [*self._levels[1:], newest]
        for first, ngram in zip(firsts, zip(*self._levels)):
            if ngram not in self._pool[first]:
                self._pool[first].append(ngram)
