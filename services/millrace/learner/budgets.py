"""How services that land on the same device share its memory: side by side, or by turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from millrace.bus.board import Budget, Device
from millrace.errors import Refusal
from millrace.job.memory import GIB
from millrace.vocabulary import Role

_USABLE = 0.94
_ASLEEP = 3 * GIB // 4  # what a sleeping service still holds
_ADVICE: Mapping[Role, str] = {
    "learner": "Set model.lora, add learner ranks, or lower train.pack_tokens or the token limit",
    "rollout": "Raise rollout.tensor_parallel, or lower sampling.max_tokens or group_size",
    "teacher": "Raise the teacher's tensor_parallel, or give each teacher a worker of its own",
}


@dataclass(frozen=True)
class Tenant:
    id: str
    role: Role
    devices: Sequence[Device]
    need: int  # on each of them


def divide(tenants: Sequence[Tenant]) -> dict[str, Budget]:
    """A budget for each tenant, or a refusal that says what to change."""
    offers: dict[str, list[tuple[int, bool]]] = {tenant.id: [] for tenant in tenants}
    for device in {device.id: device for tenant in tenants for device in tenant.devices}.values():
        sharing = [t for t in tenants if any(each.id == device.id for each in t.devices)]
        usable = round(device.memory * _USABLE)
        if (spare := usable - sum(tenant.need for tenant in sharing)) >= 0:
            # Spare memory becomes a larger cache, or activations that need not be recomputed.
            takers = [tenant for tenant in sharing if tenant.role != "teacher"] or sharing
            for tenant in sharing:
                offers[tenant.id].append(
                    (tenant.need + spare // len(takers) * (tenant in takers), False)
                )
            continue
        room = usable - _ASLEEP * (len(sharing) - 1)
        for tenant in sharing:
            if tenant.need > room:
                raise Refusal(
                    f"the {tenant.role} needs about {tenant.need / GIB:.1f} GiB on {device.id}, "
                    f"which can give it {max(room, 0) / GIB:.1f} GiB. {_ADVICE[tenant.role]}."
                )
            offers[tenant.id].append((room, True))
    return {
        tenant.id: Budget(
            need=tenant.need,
            memory=min(memory for memory, _ in offers[tenant.id]),
            sleeps=any(sleeps for _, sleeps in offers[tenant.id]),
        )
        for tenant in tenants
    }


def extend(granted: Mapping[str, Budget], tenants: Sequence[Tenant]) -> dict[str, Budget]:
    """In mid-job a budget stands. A newcomer gets one only if that takes nothing from anyone."""
    kept = {
        t.id: granted[t.id] for t in tenants if t.id in granted and granted[t.id].need == t.need
    }
    for newcomer in (tenant for tenant in tenants if tenant.id not in kept):
        try:
            plan = divide([tenant for tenant in tenants if tenant.id in kept or tenant is newcomer])
        except Refusal:
            continue
        own = {device.id for device in newcomer.devices}
        neighbours = [t.id for t in tenants if t.id in kept and own & {d.id for d in t.devices}]
        if all(
            (kept[n].memory or 0) <= (plan[n].memory or 0) and kept[n].sleeps >= plan[n].sleeps
            for n in neighbours
        ):
            kept[newcomer.id] = plan[newcomer.id]
    return kept
