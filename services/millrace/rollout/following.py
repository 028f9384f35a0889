"""How a rollout worker gets the weights: from the learner, or from another worker's relay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from millrace.background import repeating
from millrace.bus.board import FAN_OUT, Record
from millrace.bus.presence import POLL_SECONDS
from millrace.bus.worker import Session
from millrace.engines.protocol import Borrow
from millrace.settings import Settings, address
from millrace.weights.publisher import Publisher
from millrace.weights.subscriber import Subscriber


@contextmanager
def following(
    session: Session, settings: Settings, offer: Callable[[Borrow], None]
) -> Iterator[Subscriber]:
    """Enters once the worker holds a version."""
    record, worker = session.record, session.worker

    def follow() -> None:
        weights.follow(session.record.sources.get(worker.id))

    with ExitStack() as stack:
        relay = None
        if _can_relay(record, settings):
            relay = stack.enter_context(Publisher(record.attempt, settings, settings.relay_port))
        worker.report(relay=relay.address if relay else "")
        while session.record.rollout_replicas > FAN_OUT and worker.id not in session.record.sources:
            session.wait()
        weights = Subscriber(
            record.weights, record.attempt, settings, offer, record.weights_tls, relay
        )
        follow()
        stack.enter_context(weights)
        stack.enter_context(repeating(follow, 2 * POLL_SECONDS))
        while weights.version is None:
            session.wait(trouble[1] if (trouble := weights.trouble) else None)
        yield weights


def _can_relay(record: Record, settings: Settings) -> bool:
    """If others can tell where it is, and it is as well protected as the learner."""
    beside_learner = record.weights.startswith(address(settings.bind, 0).removesuffix("0"))
    findable = bool(settings.advertise) or beside_learner
    return findable and bool(settings.tls_cert_file) == record.weights_tls
