"""`auto` drafts only with what the machines have room for."""

from msgspec.structs import replace

from outrider.engine.fit import Fit, assess
from outrider.engine.startup import partition, place_ranks
from outrider.executor.cluster.machine import Placement
from outrider.executor.plan import Plan
from outrider.modeling.decoder import NO_EXPORTS
from outrider.speculation.suffix import Suffix

# A drafter may cost a tenth of the context, or any of it beyond this.
KEPT_SHARE, AMPLE_CONTEXT = 0.9, 65_536


def affordable(plan: Plan, placements: list[Placement]) -> Plan:
    """With the model's own head, or else with n-grams, whose drafts still take room in rings, or
    else with no drafter."""
    if not ((config := plan.options.speculation()) and config.method == "auto"):
        return plan
    fit = _fit(plan, placements)
    if fit.max_model_len >= min(plan.context, AMPLE_CONTEXT) and not fit.notes:
        return plan
    headless = replace(plan, drafter=Suffix(), exports=NO_EXPORTS).partitioned()
    plain = replace(headless, drafter=None, options=plan.options.replace(speculative_config=None))
    best = _fit(plain, placements)

    def will_do(fit: Fit) -> bool:
        is_long = fit.max_model_len >= min(KEPT_SHARE * best.max_model_len, AMPLE_CONTEXT)
        return fit.fits and is_long and len(fit.notes) <= len(best.notes)

    if will_do(fit):
        return plan
    return headless if best.refusal or will_do(_fit(headless, placements)) else plain


def _fit(plan: Plan, placements: list[Placement]) -> Fit:
    try:
        plan = partition(plan, placements)
    except ValueError as error:
        return Fit.refused(str(error))
    return assess(plan, place_ranks(plan, placements), placements)
