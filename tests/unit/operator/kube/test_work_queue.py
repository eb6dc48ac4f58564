import asyncio

import pytest

from modelserver_operator.kube.work_queue import Priority, WorkQueue
from modelserver_operator.state.objects import Key

A, B = Key("ns", "a"), Key("ns", "b")


async def test_key_is_reconciled_by_one_consumer_and_again_if_it_changed_meanwhile():
    queue, seen, release = WorkQueue(), asyncio.Queue(), asyncio.Event()

    async def reconcile(key):
        seen.put_nowait(key)
        if key == A:
            await release.wait()

    consumers = [asyncio.create_task(queue.consume(reconcile)) for _ in range(3)]
    queue.add(A)
    queue.add(A)
    assert await seen.get() == A
    for key in (A, A, B):
        queue.add(key)
    assert await seen.get() == B
    release.set()
    assert await seen.get() == A
    queue.add(B)
    assert await seen.get() == B
    for consumer in consumers:
        consumer.cancel()


async def test_failed_key_is_retried():
    queue, tries, done = WorkQueue(), [], asyncio.Event()

    async def reconcile(key):
        tries.append(key)
        if len(tries) == 1:
            raise ConnectionError
        done.set()

    consumer = asyncio.create_task(queue.consume(reconcile))
    queue.add(A)
    await done.wait()
    consumer.cancel()
    assert tries == [A, A]


async def test_key_that_hangs_holds_up_no_other():
    queue, done = WorkQueue(), asyncio.Event()

    async def reconcile(key):
        if key == A:
            await asyncio.Event().wait()
        done.set()

    consumer = asyncio.create_task(queue.consume(reconcile))
    queue.add(A)
    queue.add(B)
    await asyncio.wait_for(done.wait(), 30)
    consumer.cancel()


async def test_slow_api_server_gets_ever_fewer_new_reconciles(monkeypatch):
    queue, patiences, enough = WorkQueue(), [], asyncio.Event()

    async def wait(tasks, timeout):  # noqa: ASYNC109
        patiences.append(timeout)
        if len(patiences) == 50:
            enough.set()
            await asyncio.Event().wait()

    monkeypatch.setattr(asyncio, "wait", wait)
    for number in range(100):
        queue.add(Key("ns", str(number)))
    consumer = asyncio.create_task(queue.consume(lambda _: asyncio.Event().wait()))
    await enough.wait()
    consumer.cancel()
    assert patiences == pytest.approx([0.1 * hanging for hanging in range(1, 51)])


async def test_urgent_key_passes_a_waiting_fleet_and_is_reconciled_once():
    queue, order, done = WorkQueue(), [], asyncio.Event()
    fleet = [Key("ns", str(number)) for number in range(100)]

    async def reconcile(key):
        order.append(key)
        if key == fleet[-1]:
            done.set()

    for key in fleet:
        queue.add(key, Priority.BACKGROUND)
    queue.add(fleet[50], Priority.URGENT)
    queue.add(fleet[50], Priority.BACKGROUND)
    consumer = asyncio.create_task(queue.consume(reconcile))
    await done.wait()
    consumer.cancel()
    assert order == [fleet[50], *fleet[:50], *fleet[51:]]
