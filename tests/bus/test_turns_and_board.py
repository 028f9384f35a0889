import threading
import time
from dataclasses import replace

from millrace.bus.board import Board, Heartbeat, Record
from millrace.bus.turns import Turns
from tests.support import until


def test_turns_on_a_device_are_exclusive_and_in_order_of_arrival(bus):
    order, threads = [], []

    def compute(name):
        with Turns(replace(bus, lapse=0.5), "gpu", name).take():
            order.append(name)

    with Turns(replace(bus, lapse=0.5), "gpu", "first").take():
        for name in "cab":
            threads.append(threading.Thread(target=compute, args=(name,)))
            threads[-1].start()
            until(lambda: bus.redis.llen(bus.key("turns", "gpu")) == len(threads) + 1)
        with Turns(bus, "other gpu", "elsewhere").take():
            time.sleep(1)
        assert order == []
    for thread in threads:
        thread.join()
    assert order == list("cab")


def test_a_dead_holders_turn_expires(bus):
    assert Turns(replace(bus, lapse=0.3), "gpu", "dead")._queue("join")
    with Turns(replace(bus, lapse=0.3), "gpu", "live").take():
        assert bus.redis.lrange(bus.key("turns", "gpu"), 0, -1) == [b"live"]


def test_only_the_holder_of_the_lease_writes_the_record(bus):
    board, record = Board(bus), Record(attempt="1", job_id="j", job={}, files={}, weights="")
    assert board.hold("first", record)
    assert not board.hold("second", None)
    assert board.read() == (True, record)
    assert board.hold("first", None)
    assert board.read() == (True, None)
    board.release("second")
    assert not board.hold("second", None)
    board.release("first")
    assert board.read() == (False, None)


def test_a_silent_worker_is_forgotten(bus):
    silent = Heartbeat(id="silent", role="rollout", devices=[], seen=time.time() - 60)
    bus.redis.hset(bus.key("workers"), silent.id, silent.model_dump_json())
    Board(bus).beat(Heartbeat(id="live", role="teacher", devices=[]))
    assert [worker.id for worker in Board(bus).workers()] == ["live"]
    assert bus.redis.hkeys(bus.key("workers")) == [b"live"]
