from modelserver_operator.kube.resolve_slots import ResolveSlots
from modelserver_operator.state.objects import Key


def test_every_waiting_model_gets_its_turn_and_few_run_at_once():
    due, running, finished = [Key("ns", str(number)) for number in range(30)], [], []
    slots = ResolveSlots(lambda key, _: due.append(key))
    while due or running:
        if not due:
            finished.append(running.pop(0))
            slots.release(finished[-1])
        elif slots.has_room_for(key := due.pop(0)):
            running.append(key)
            slots.hold(key)
        else:
            slots.wait(key)
        assert len(running) <= 8
    assert [key.name for key in finished] == [str(number) for number in range(30)]
