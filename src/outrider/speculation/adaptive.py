"""Draft lengths that maximise tokens per second, given measured odds and measured costs."""

import math
import operator
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from outrider.sequence import Sequence
from outrider.speculation.costs import CostCurve
from outrider.speculation.drafter import Drafter, Offer
from outrider.speculation.odds import Odds
from outrider.speculation.speculator import Speculator

# Drafting must promise this much, since the estimates that chose it were picked for looking good.
REQUIRED_GAIN = 1.03
# The share of time that may go to finding out whether an idle drafter would pay again.
PROBING_SHARE = 0.01
# A span is sent ahead of unverified ones only for guesses at least this likely to count.
RUN_AHEAD_CHANCE = 0.4
# Catching up is paid once, and then serves for the rest of a sequence, or this many tokens.
SETUP_HORIZON = 256


@dataclass(slots=True, eq=False)
class Bid:
    sequence: Sequence
    drafter: Drafter
    offer: Offer
    rates: list[float]
    chances: list[float]  # the tokens that each further guess is expected to add
    count: int = 0  # how many of them are taken

    @property
    def setup_share(self) -> float:
        """The part of the setup time that one round should bear."""
        most = self.sequence.params.max_tokens
        left = most - self.sequence.num_generated if most else SETUP_HORIZON
        return self.offer.setup_seconds * min(1, 2 / min(left, SETUP_HORIZON))


class AdaptiveSpeculator(Speculator):
    """Each sequence takes its guesses from whichever drafter is the better bet at that step."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self.drafter = drafters[0]
        self._odds = {drafter: Odds() for drafter in drafters}
        self._step_costs = CostCurve()
        self._probing_seconds = 0.0
        self._rates_sent: dict[Sequence, list[float]] = {}  # of its latest guesses, in order

    def observe(self, rows: int, seconds: float) -> None:
        self._step_costs.observe(rows, seconds)
        self._probing_seconds += PROBING_SHARE * seconds

    def guess(self, limits: dict[Sequence, int], rows: int) -> dict[Sequence, list[int]]:
        contenders = [[self._bid(d, each, n) for d in self._odds] for each, n in limits.items()]
        # One plain step, now and then, measures what drafting has to beat.
        if rows and not self._step_costs.knows(rows):
            return {}
        bids = [max(rivals, key=lambda bid: self._worth(bid, len(limits))) for rivals in contenders]
        if rows:
            self._share_out(bids, rows)
        else:
            for bid in bids:
                bid.count = sum(chance >= RUN_AHEAD_CHANCE for chance in bid.chances)
        guesses: dict[Sequence, list[int]] = {}
        for drafter in self._odds:
            guesses |= self._order(drafter, [bid for bid in bids if bid.drafter is drafter])
        for bid in bids:
            sent = bid.rates[: len(guesses.get(bid.sequence, ()))]
            self._rates_sent[bid.sequence] = self._rates_in_flight(bid.sequence) + sent
        if rows:
            self._pass_over([rivals[0] for rivals in contenders if not rivals[0].count])
        return guesses

    def forget(self, sequence: Sequence) -> None:
        for drafter, odds in self._odds.items():
            drafter.forget(sequence)
            odds.forget(sequence)
        self._rates_sent.pop(sequence, None)

    def _rates_in_flight(self, sequence: Sequence) -> list[float]:
        return self._rates_sent[sequence][-sequence.num_guesses :] if sequence.num_guesses else []

    def _bid(self, drafter: Drafter, sequence: Sequence, limit: int) -> Bid:
        odds, offer = self._odds[drafter], drafter.offer(sequence, limit)
        odds.judge(sequence)
        if offer.free_guesses:
            odds.note(sequence, offer.free_guesses, offer.kinds)
        rates = odds.rates(sequence, offer.kinds)
        footing = math.prod(self._rates_in_flight(sequence))
        chances = list(accumulate(rates, operator.mul, initial=footing))[1:]
        return Bid(sequence, drafter, offer, rates, chances)

    def _worth(self, bid: Bid, sequences: int) -> float:
        """Roughly the best rate that the bid gives if every sequence has one like it."""
        if len(self._odds) == 1:
            return 0.0
        tokens, best, drafting = 1.0, 0.0, bid.drafter.round_seconds(sequences)
        for count, chance in enumerate(bid.chances, start=1):
            tokens += chance
            verifying = self._step_costs.seconds(sequences * (count + 1))
            rate = tokens / (verifying + count * drafting + sequences * bid.setup_share)
            if rate < best:
                break
            best = rate
        return best

    def _share_out(self, bids: list[Bid], rows: int) -> None:
        """Adds guesses, likeliest first, and keeps the number at which the rate peaks."""
        step_seconds = self._step_costs.seconds
        # The prompt chunks in the step make extra rows dearer, but their time is not decoding's.
        tokens, seconds = float(len(bids)), step_seconds(len(bids)) - step_seconds(rows)
        best_rate, best_count = REQUIRED_GAIN * tokens / step_seconds(len(bids)), 0
        queue = [(chance, depth, bid) for bid in bids for depth, chance in enumerate(bid.chances)]
        queue.sort(key=lambda entry: -entry[0])
        widths: Counter[tuple[Drafter, int]] = Counter()
        for count, (chance, depth, bid) in enumerate(queue, start=1):
            width = widths[bid.drafter, depth]
            widths[bid.drafter, depth] += 1
            tokens += chance
            seconds += bid.drafter.round_seconds(width + 1) - bid.drafter.round_seconds(width)
            seconds += 0 if depth else bid.setup_share
            if (rate := tokens / (seconds + step_seconds(rows + count))) > best_rate:
                best_rate, best_count = rate, count
        for _, _, bid in queue[:best_count]:
            bid.count += 1

    def _order(self, drafter: Drafter, bids: list[Bid]) -> dict[Sequence, list[int]]:
        taken = [bid for bid in bids if bid.count]
        guesses = drafter.propose({bid.sequence: bid.count for bid in taken})
        for bid in taken:
            if not bid.offer.free_guesses:
                self._odds[drafter].note(bid.sequence, guesses[bid.sequence], bid.offer.kinds)
        if taken and drafter is self.drafter:
            self._probing_seconds = 0.0
        return guesses

    def _pass_over(self, bids: list[Bid]) -> None:
        """Spends saved-up time on one guess from the idle drafter. It is judged, but not sent."""
        for bid in bids:
            self.drafter.pass_over(bid.sequence)
        if untested := [bid for bid in bids if bid.chances and not bid.offer.free_guesses]:
            bid = min(untested, key=lambda bid: bid.offer.setup_seconds)
            if self._probing_seconds >= bid.offer.setup_seconds + self.drafter.round_seconds(1):
                bid.count = 1
                self._order(self.drafter, [bid])
