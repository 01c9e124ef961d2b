"""What of a model a target gets: one head of a hybrid, and only the tensors that it has a use for."""

from dataclasses import replace

from portamento.families.parakeet.config import COUNTER, FILTERS, WINDOW, Config, Head
from portamento.families.parakeet.layouts import NEMO, to_canonical
from portamento.families.parakeet.limits import refuse_obstacles
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.targets.graphs import refuse_chunks
from portamento.targets.target import Job


def canonical(model: Model) -> Plan:
    config: Config = model.config
    plan = to_canonical(dict(model.checkpoint), model.layout, config)
    others = [name for name in plan.tensors if not config.holds(name)]
    return plan.without(others, f"only the {config.heads[0]} head was chosen") if others else plan


def with_only(model: Model, head: Head) -> Model:
    return replace(model, config=model.config.with_only(head, "--option"))


def learned(plan: Plan, keep_counters: bool = False) -> Plan:
    plan = plan.without((WINDOW, FILTERS), "the runtime works these tables out from its settings")
    counters = [name for name in plan.tensors if name.endswith(COUNTER) and not keep_counters]
    return plan.without(counters, "used only in training")


def chosen(target: str, job: Job) -> tuple[Model, Plan, tuple[str, Model] | None]:
    """The model, its canonical tensors, and what its port is held to if that is less than the source."""
    model = job.model
    assert model is not None
    refuse_chunks(job)
    heads = model.config.heads
    head = job.options.get("head") or (None if target == NEMO else heads[0])
    if head:
        model = with_only(model, head)
    plan = canonical(model)
    refuse_obstacles(target, model.config, plan.tensors)
    if head is None or len(heads) == 1:
        return model, plan, None
    if "head" not in job.options:
        plan.notes.append("This is the hybrid's transducer. For its CTC head: --option head=ctc")
    return model, plan, ("", with_only(job.reference, head)) if job.reference else None
