"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from outrider.engine.engine import Engine
from outrider.engine.step_loop import Delivery

Family = type[CounterMetricFamily | GaugeMetricFamily]
LABELS = ["model_name", "engine"]
SECONDS = [scale * 10**power / 10_000 for power in range(7) for scale in (10, 25, 50, 75)]
TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]


class Metrics(Collector):
    """Totals are read from the scheduler at each scrape, so the step loop records only timings."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._scheduler = engine.scheduler
        self._labels = [model_name, "0"]
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._finished = Counter(
            "vllm:request_success",
            "Completions that have ended.",
            [*LABELS, "finished_reason"],
            registry=self.registry,
        )
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(*self._labels, reason)
        histogram = self._histogram
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self._gap = histogram("inter_token_latency_seconds", "Between a completion's steps.")
        self._total = histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self._queue = histogram("request_queue_time_seconds", "Arrival to admission.")
        self._prefill = histogram("request_prefill_time_seconds", "Admission to first token.")
        self._decode = histogram("request_decode_time_seconds", "First token to last.")
        self._inference = histogram("request_inference_time_seconds", "Admission to last token.")
        self._per_token = histogram("request_time_per_output_token_seconds", "Mean, when decoding.")
        self._prompt = histogram("request_prompt_tokens", "Prompt length.", TOKENS)
        self._generated = histogram("request_generation_tokens", "Completion length.", TOKENS)

    def observe(self, delivery: Delivery, now: float) -> None:
        request = delivery.request
        if request.finish_reason:
            self._finished.labels(*self._labels, request.finish_reason).inc()
        if request.finish_reason == "abort" or request.admitted_at is None:
            return
        if delivery.last_token_at is None:
            self._first_token.observe(now - delivery.arrived_at)
            self._queue.observe(request.admitted_at - delivery.arrived_at)
            self._prefill.observe(now - request.admitted_at)
        else:
            self._gap.observe(now - delivery.last_token_at)
        if request.finish_reason:
            decoding = now - (delivery.first_token_at or now)
            self._total.observe(now - delivery.arrived_at)
            self._inference.observe(now - request.admitted_at)
            self._decode.observe(decoding)
            if request.num_generated > 1:
                self._per_token.observe(decoding / (request.num_generated - 1))
            self._prompt.observe(request.prompt_length)
            self._generated.observe(request.num_generated)

    def collect(self) -> Iterator[Metric]:
        stats, cache_manager = self._scheduler.stats, self._scheduler.cache_manager
        loaded, cache_use = stats.store_loaded_tokens, cache_manager.usage
        for name, description, level in (
            ("num_requests_running", "Completions with a slot.", len(cache_manager.running)),
            ("num_requests_waiting", "Completions without a slot.", self._scheduler.num_waiting),
            ("kv_cache_usage_perc", "The share of cache blocks held, up to 1.", cache_use),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", cache_use),
        ):
            yield self._single(GaugeMetricFamily, f"vllm:{name}", description, level)
        for name, description, total in (
            ("prompt_tokens", "Prompt tokens admitted.", stats.prompt_tokens),
            ("generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up.", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found cached.", stats.cached_tokens),
            ("num_preemptions", "Times a completion lost its slot.", stats.preemptions),
            ("spec_decode_num_drafts", "Spans that carried drafts.", stats.draft_rounds),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens),
            ("external_prefix_cache_hits", "Tokens loaded from the store.", loaded),
        ):
            yield self._single(CounterMetricFamily, f"vllm:{name}", description, total)
        for name, description, total in (
            ("saved_tokens", "Tokens handed to the store.", stats.store_saved_tokens),
            ("errors", "Calls to the store that failed, and bad entries.", stats.store_errors),
        ):
            yield self._single(CounterMetricFamily, f"outrider:kv_store_{name}", description, total)
        yield self._counters(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts accepted, by their place in the span.",
            "position",
            stats.accepted_tokens_by_position,
        )
        yield self._counters(
            "outrider:stage_busy_seconds",
            "Time that each pipeline stage has spent computing.",
            "stage",
            stats.stage_busy_seconds,
        )

    def _single(self, kind: Family, name: str, description: str, value: float) -> Metric:
        family = kind(name, description, labels=LABELS)
        family.add_metric(self._labels, value)
        return family

    def _counters(self, name: str, description: str, label: str, totals: Sequence[float]) -> Metric:
        family = CounterMetricFamily(name, description, labels=[*LABELS, label])
        for index, total in enumerate(totals):
            family.add_metric([*self._labels, str(index)], total)
        return family

    def _histogram(
        self, name: str, description: str, buckets: Sequence[float] = SECONDS
    ) -> Histogram:
        family = Histogram(
            f"vllm:{name}", description, LABELS, buckets=buckets, registry=self.registry
        )
        return family.labels(*self._labels)
