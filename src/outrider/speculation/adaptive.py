"""Draft lengths that maximise tokens per second, given measured odds and measured costs."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from outrider.core.request import Request
from outrider.speculation.costs import DENSE, CostCurve, Workload
from outrider.speculation.drafter import Drafter, Offer
from outrider.speculation.odds import Odds
from outrider.speculation.speculator import Drafts, Speculator

# Drafting must promise this much, since the estimates that chose it were picked for looking good.
REQUIRED_GAIN = 1.03
# The share of time that may go to finding out whether an idle drafter would pay again.
PROBING_SHARE = 0.01
# Even idle time is not quite free: stages may share memory bandwidth, and estimates are off.
FREE_TIME_PRICE = 0.2
# Catching up is paid once, and then serves for the rest of a request, or this many tokens.
SETUP_HORIZON = 256

# In tokens, of so many drafts: from their number, the time to make them, and the time spent so far
Price = Callable[[int, float, float], float]


@dataclass(slots=True, eq=False)
class Bid:
    request: Request
    drafter: Drafter
    offer: Offer
    footing: float  # the chance that the drafts in flight hold
    rates: list[float] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # the tokens that each draft should add
    count: int = 0  # how many of them are taken
    made: int = 0  # how many are known by their own odds, and take no more time

    def rate(self, rates: list[float]) -> None:
        self.rates = rates
        self.chances = list(accumulate(rates, operator.mul, initial=self.footing))[1:]

    @property
    def setup_share(self) -> float:
        """The part of the setup time that one round should bear."""
        most = self.request.params.max_tokens
        left = most - self.request.num_generated if most else SETUP_HORIZON
        return self.offer.setup_seconds * min(1, 2 / min(left, SETUP_HORIZON))


class AdaptiveSpeculator(Speculator):
    """Each request takes its drafts from whichever drafter is the better bet at that step.

    It first plans by the odds that such drafts usually have, which also says what time is worth.
    Then it goes by the drafter's confidence in each draft, as that becomes known.
    """

    def __init__(self, drafters: list[Drafter], workload: Workload = DENSE, depth: int = 1) -> None:
        """`depth` is the number of steps that one request can have in flight."""
        self.drafter, self._depth = drafters[0], depth
        self._odds = {drafter: Odds() for drafter in drafters}
        self._step_costs = CostCurve(workload)
        self._first_stage_costs = CostCurve(workload)
        self._rate = math.inf  # the tokens a second that the last real step promised
        self._probing_seconds = 0.0
        self._rates_sent: dict[Request, list[float]] = {}  # of its latest drafts, in order

    def observe(self, rows: int, seconds: float, first_stage_seconds: float) -> None:
        self._step_costs.observe(rows, seconds)
        self._first_stage_costs.observe(rows, first_stage_seconds)
        self._probing_seconds += PROBING_SHARE * seconds

    def draft(self, limits: dict[Request, int], rows: int) -> Drafts:
        contenders = [[self._bid(d, each, n) for d in self._odds] for each, n in limits.items()]
        # One plain step, now and then, measures what drafting has to beat.
        if not self._step_costs.knows(rows):
            return {}
        bids = [max(rivals, key=lambda bid: self._worth(bid, len(limits))) for rivals in contenders]
        self._share_out(bids, rows)
        for own, *_ in contenders:
            self.drafter.expect(own.request, own.count)
        idle = [own for own, *_ in contenders if not own.count]
        seconds, rate = self._step_costs.seconds, self._rate
        if 2 * len(self._rates_sent) <= self._depth and all(x.drafter.runs_ahead for x in bids):
            # A draft that is left out can follow one stage behind, so that is all that it saves.
            rate = max(rate, 1 / (seconds(1) / self._depth + bids[0].drafter.round_seconds(1)))

        def price(count: int, drafting: float, spent: float) -> float:
            return rate * (drafting + seconds(rows + count) - seconds(rows))

        if rate > self._rate:
            _take(bids, price)
        drafts = self._place(bids, price)
        self._probe(idle)
        return drafts

    def draft_ahead(self, limits: dict[Request, int], oldest_rows: int, age: float) -> Drafts:
        """Until the next result comes, this stage has nothing else to do, so its time is free.
        What it spends beyond that holds up the real step that the result may call for."""
        free_seconds = max(0.0, self._step_costs.seconds(oldest_rows) - age)

        def price(count: int, drafting: float, spent: float) -> float:
            seconds = drafting + self._first_stage_costs.seconds(count)
            lost = max(0.0, seconds - max(0.0, free_seconds - spent))
            return self._rate * (lost + FREE_TIME_PRICE * seconds)

        contenders = [[self._bid(d, each, n) for d in self._odds] for each, n in limits.items()]
        bids = [max(rivals, key=lambda bid: _take([bid], price)) for rivals in contenders]
        _take(bids, price)
        return self._place(bids, price)

    def forget(self, request: Request) -> None:
        for drafter, odds in self._odds.items():
            drafter.forget(request)
            odds.forget(request)
        self._rates_sent.pop(request, None)

    def _rates_in_flight(self, request: Request) -> list[float]:
        return self._rates_sent[request][-request.num_drafts :] if request.num_drafts else []

    def _bid(self, drafter: Drafter, request: Request, limit: int) -> Bid:
        odds, offer = self._odds[drafter], drafter.offer(request, limit)
        odds.judge(request)
        if offer.ready:
            odds.note(request, offer.ready, offer.kinds, offer.confidences)
        bid = Bid(request, drafter, offer, math.prod(self._rates_in_flight(request)))
        bid.rate(odds.rates(request, offer.kinds))
        return bid

    def _worth(self, bid: Bid, requests: int) -> float:
        """Roughly the best rate that the bid gives if every request has one like it."""
        if len(self._odds) == 1:
            return 0.0
        tokens, best, drafting = 1.0, 0.0, 0.0
        for count, chance in enumerate(bid.chances, start=1):
            tokens += chance
            drafting += bid.drafter.round_seconds(requests, count - 1)
            verifying = self._step_costs.seconds(requests * (count + 1))
            rate = tokens / (verifying + drafting + requests * bid.setup_share)
            if rate < best:
                break
            best = rate
        return best

    def _share_out(self, bids: list[Bid], rows: int) -> None:
        """Adds drafts, likeliest first, and keeps the number at which the rate peaks."""
        step_seconds = self._step_costs.seconds
        # The prompt chunks in the step make extra rows dearer, but their time is not decoding's.
        others = step_seconds(rows) - step_seconds(len(bids))
        self._rate, taken = REQUIRED_GAIN * len(bids) / step_seconds(len(bids)), 0
        options = list(_likeliest_first(bids))
        for count, (_, tokens, drafting) in enumerate(options, start=1):
            rate = (len(bids) + tokens) / (drafting + step_seconds(rows + count) - others)
            if rate > self._rate:
                self._rate, taken = rate, count
        for bid, _, _ in options[:taken]:
            bid.count += 1

    def _reconsider(self, bids: list[Bid], price: Price) -> None:
        """Has one more draft made wherever one is wanted, and chooses anew, until none is."""
        drafter, spent = self.drafter, 0.0
        if known := [bid for bid in bids if bid.offer.confidences]:
            for bid in known:
                self._inform(bid, may_grow=drafter.extends)
            _take(bids, price)
        own = [bid for bid in bids if bid.drafter is drafter and drafter.extends]
        while wanting := [bid for bid in own if bid.count > bid.made]:
            drafter.extend([bid.request for bid in wanting])
            spent += drafter.round_seconds(len(wanting))
            self._probing_seconds = 0.0
            for bid in wanting:
                bid.offer = offer = drafter.offer(bid.request, len(bid.rates))
                self._odds[drafter].note(bid.request, offer.ready, offer.kinds, offer.confidences)
                self._inform(bid, may_grow=len(offer.ready) > bid.made)
            _take(bids, price, spent)

    def _inform(self, bid: Bid, may_grow: bool) -> None:
        known = self._odds[bid.drafter].calibrated(bid.offer.confidences)
        bid.made = len(known)
        bid.rate(known + bid.rates[bid.made :] if may_grow else known)

    def _place(self, bids: list[Bid], price: Price) -> Drafts:
        self._reconsider(bids, price)
        drafts: Drafts = {}
        for drafter in self._odds:
            drafts |= self._order(drafter, [bid for bid in bids if bid.drafter is drafter])
        for bid in bids:
            sent = bid.rates[: len(drafts.get(bid.request, ()))]
            self._rates_sent[bid.request] = self._rates_in_flight(bid.request) + sent
        return drafts

    def _order(self, drafter: Drafter, bids: list[Bid]) -> Drafts:
        taken = [bid for bid in bids if bid.count]
        drafts = drafter.propose({bid.request: bid.count for bid in taken})
        for bid in taken:
            if not bid.offer.ready:
                self._odds[drafter].note(bid.request, drafts[bid.request], bid.offer.kinds)
        if taken and drafter is self.drafter:
            self._probing_seconds = 0.0
        return drafts

    def _probe(self, bids: list[Bid]) -> None:
        """Spends saved-up time on one draft from the idle drafter. It is judged, but not sent."""
        if untested := [bid for bid in bids if bid.chances and not bid.offer.ready]:
            bid = min(untested, key=lambda bid: bid.offer.setup_seconds)
            if self._probing_seconds >= bid.offer.setup_seconds + self.drafter.round_seconds(1):
                bid.count = 1
                self.drafter.expect(bid.request, 1)
                self._order(self.drafter, [bid])


def _take(bids: list[Bid], price: Price, spent: float = 0.0) -> float:
    """Sets the counts at which the tokens exceed their price by the most. Returns that gain."""
    best, taken, options = 0.0, 0, list(_likeliest_first(bids))
    for count, (_, tokens, drafting) in enumerate(options, start=1):
        if (gain := tokens - price(count, drafting, spent)) > best:
            best, taken = gain, count
    for bid in bids:
        bid.count = 0
    for bid, _, _ in options[:taken]:
        bid.count += 1
    return best


def _likeliest_first(bids: list[Bid]) -> Iterator[tuple[Bid, float, float]]:
    """Each draft's bid, with the tokens expected and the time spent drafting up to that draft."""
    queue = [(chance, depth, bid) for bid in bids for depth, chance in enumerate(bid.chances)]
    queue.sort(key=lambda entry: -entry[0])
    widths: Counter[tuple[Drafter, int]] = Counter()
    tokens = seconds = 0.0
    for chance, depth, bid in queue:
        tokens += chance
        if depth >= bid.made:
            key, cost = (bid.drafter, depth - bid.made), bid.drafter.round_seconds
            widths[key] += 1
            seconds += cost(widths[key], depth) - cost(widths[key] - 1, depth)
            seconds += 0 if depth else bid.setup_share
        yield bid, tokens, seconds
