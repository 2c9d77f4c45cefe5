"""Draft lengths that maximise tokens per second, given measured odds and measured costs."""

import math
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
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


@dataclass(slots=True, eq=False)
class Bid:
    request: Request
    drafter: Drafter
    offer: Offer
    rates: list[float]
    chances: list[float]  # the tokens that each further draft is expected to add
    count: int = 0  # how many of them are taken

    @property
    def setup_share(self) -> float:
        """The part of the setup time that one round should bear."""
        most = self.request.params.max_tokens
        left = most - self.request.num_generated if most else SETUP_HORIZON
        return self.offer.setup_seconds * min(1, 2 / min(left, SETUP_HORIZON))


class AdaptiveSpeculator(Speculator):
    """Each request takes its drafts from whichever drafter is the better bet at that step."""

    def __init__(self, drafters: list[Drafter], workload: Workload = DENSE) -> None:
        self.drafter = drafters[0]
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
        drafts = self._place(bids)
        self._pass_over([rivals[0] for rivals in contenders if not rivals[0].count])
        return drafts

    def draft_ahead(self, limits: dict[Request, int], oldest_rows: int, age: float) -> Drafts:
        """Until the next result comes, this stage has nothing else to do, so its time is free.
        What it spends beyond that holds up the real step that the result may call for."""
        free_seconds = max(0.0, self._step_costs.seconds(oldest_rows) - age)

        def best_use(bids: list[Bid]) -> tuple[float, list[Bid]]:
            best, taken, options = 0.0, 0, list(_likeliest_first(bids))
            for count, (_, tokens, drafting) in enumerate(options, start=1):
                seconds = drafting + self._first_stage_costs.seconds(count)
                lost = max(0.0, seconds - free_seconds) + FREE_TIME_PRICE * seconds
                if (gain := tokens - self._rate * lost) > best:
                    best, taken = gain, count
            return best, [bid for bid, _, _ in options[:taken]]

        contenders = [[self._bid(d, each, n) for d in self._odds] for each, n in limits.items()]
        bids = [max(rivals, key=lambda bid: best_use([bid])[0]) for rivals in contenders]
        for bid in best_use(bids)[1]:
            bid.count += 1
        return self._place(bids)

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
            odds.note(request, offer.ready, offer.kinds)
        rates = odds.rates(request, offer.kinds)
        footing = math.prod(self._rates_in_flight(request))
        chances = list(accumulate(rates, operator.mul, initial=footing))[1:]
        return Bid(request, drafter, offer, rates, chances)

    def _worth(self, bid: Bid, requests: int) -> float:
        """Roughly the best rate that the bid gives if every request has one like it."""
        if len(self._odds) == 1:
            return 0.0
        tokens, best, drafting = 1.0, 0.0, bid.drafter.round_seconds(requests)
        for count, chance in enumerate(bid.chances, start=1):
            tokens += chance
            verifying = self._step_costs.seconds(requests * (count + 1))
            rate = tokens / (verifying + count * drafting + requests * bid.setup_share)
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

    def _place(self, bids: list[Bid]) -> Drafts:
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

    def _pass_over(self, bids: list[Bid]) -> None:
        """Spends saved-up time on one draft from the idle drafter. It is judged, but not sent."""
        for bid in bids:
            self.drafter.pass_over(bid.request)
        if untested := [bid for bid in bids if bid.chances and not bid.offer.ready]:
            bid = min(untested, key=lambda bid: bid.offer.setup_seconds)
            if self._probing_seconds >= bid.offer.setup_seconds + self.drafter.round_seconds(1):
                bid.count = 1
                self._order(self.drafter, [bid])


def _likeliest_first(bids: list[Bid]) -> Iterator[tuple[Bid, float, float]]:
    """Each draft's bid, with the tokens expected and the time spent drafting up to that draft."""
    queue = [(chance, depth, bid) for bid in bids for depth, chance in enumerate(bid.chances)]
    queue.sort(key=lambda entry: -entry[0])
    widths: Counter[tuple[Drafter, int]] = Counter()
    tokens = seconds = 0.0
    for chance, depth, bid in queue:
        width = widths[bid.drafter, depth]
        widths[bid.drafter, depth] += 1
        tokens += chance
        seconds += bid.drafter.round_seconds(width + 1) - bid.drafter.round_seconds(width)
        seconds += 0 if depth else bid.setup_share
        yield bid, tokens, seconds
