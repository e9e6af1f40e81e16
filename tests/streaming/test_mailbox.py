"""The delivery mechanism, with the schedule in the test's hands."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agents_sync import (
    Cancelled,
    Completed,
    Disconnected,
    DisconnectReason,
    DurableEvent,
    LiveGap,
    RunStarted,
    Token,
)
from agents_sync.model import CancelToken
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy


def everything(event):
    return True


class Consumer:
    """Reads a real mailbox one event at a time, beside a model of what it must get."""

    def __init__(self, broadcaster, capacity, after_seq, log):
        self.capacity = capacity
        self.mailbox = Mailbox(
            MailboxPolicy(capacity, capacity, "drop", everything), broadcaster.fetch, after_seq
        )
        self.owed = [event for event in log if event.seq > after_seq]  # sent, and not accounted for
        self.fitted = []  # the live events among them for which there was room
        self.last_seq = after_seq
        self.last = None
        self.parked = False
        self._events = iter(())
        broadcaster.subscribe(self.mailbox)

    def sent(self, event):
        if not self.mailbox.closed:
            self.owed.append(event)
            if isinstance(event, Token) and len(self.fitted) < self.capacity:
                self.fitted.append(event)

    def mute(self):
        self.owed = [event for event in self.owed if isinstance(event, DurableEvent)]
        self.fitted = []

    def ring(self, _):
        assert self.parked, "rung twice for one wait"
        self.parked = False

    def read(self):
        while not self.parked and not self.mailbox.over:
            for event in self._events:
                return self.check(event)
            self._events = self.mailbox.poll(self.ring)
            if self._events is None:
                self._events, self.parked = iter(()), True

    def check(self, event):
        if isinstance(event, LiveGap):
            lost, self.owed = self.owed[: event.dropped], self.owed[event.dropped :]
            assert len(lost) == event.dropped > 0
            assert all(isinstance(each, Token) and each not in self.fitted for each in lost)
        elif isinstance(event, Token):
            assert event is self.owed.pop(0) is self.fitted.pop(0)
        elif isinstance(event, DurableEvent):
            assert event is self.owed.pop(0)
            assert event.seq == self.last_seq + 1
            self.last_seq = event.seq
        else:
            assert (self.owed, self.last) == ([], None)
            self.last = event


class Delivery(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.broadcaster = Broadcaster(on_stall=pytest.fail)
        self.token = CancelToken()
        self.log = []
        self.tokens = 0
        self.consumers = []
        self.subscribe(3, 0)

    def subscribe(self, capacity, after_seq):
        self.consumers.append(Consumer(self.broadcaster, capacity, after_seq, self.log))

    @rule(capacity=st.integers(1, 5), after_seq=st.integers(0, 3))
    def join(self, capacity, after_seq):
        self.subscribe(capacity, min(after_seq, len(self.log)))

    @rule(count=st.integers(1, 6))
    def send_live(self, count):
        for _ in range(count):
            self.tokens += 1
            event = Token(text=str(self.tokens))
            self.broadcaster.send_live(event, self.token)
            for consumer in () if self.token.cancelled else self.consumers:
                consumer.sent(event)

    @rule(count=st.integers(1, 3))
    def send_durable(self, count):
        for _ in range(count):
            self.log.append(event := RunStarted(seq=len(self.log) + 1))
            listening = [each for each in self.consumers if not each.mailbox.closed]
            self.broadcaster.send_durable([event])
            for consumer in listening:
                if consumer.mailbox.closed:  # it may lag only with its room full
                    waiting = [each for each in consumer.owed if isinstance(each, DurableEvent)]
                    assert len(waiting) >= consumer.capacity
                consumer.sent(event)

    @rule(who=st.integers(0, 9), count=st.integers(1, 6))
    def read(self, who, count):
        for _ in range(count):
            self.consumers[who % len(self.consumers)].read()

    @rule()
    def come_back_after_lagging(self):
        for consumer in list(self.consumers):
            if isinstance(consumer.last, Disconnected):
                self.check_disconnection(consumer)
                self.consumers.remove(consumer)
                self.subscribe(consumer.capacity, consumer.last.last_seq)

    @precondition(lambda self: self.tokens > 25 and not self.broadcaster.outcome)
    @rule()
    def cancel(self):
        self.broadcaster.muted = True
        self.token.cancel()
        for consumer in self.consumers:
            consumer.mute()

    @precondition(lambda self: self.tokens > 30)
    @rule()
    def end(self):
        self.broadcaster.end(Cancelled() if self.token.cancelled else Completed(output="done"))

    @invariant()
    def nobody_sleeps_on_an_event(self):
        for consumer in self.consumers:
            assert not (consumer.parked and (consumer.owed or consumer.mailbox.closed))

    def check_disconnection(self, consumer):
        assert consumer.last.reason == DisconnectReason.LAGGING
        assert consumer.last.last_seq == consumer.last_seq < len(self.log)

    def teardown(self):
        self.end()
        for consumer in self.consumers:
            while not consumer.mailbox.over:
                assert not consumer.parked
                consumer.read()
            if isinstance(consumer.last, Disconnected):
                self.check_disconnection(consumer)
            else:
                assert consumer.last is self.broadcaster.outcome


TestDelivery = Delivery.TestCase
TestDelivery.settings = settings(max_examples=40, stateful_step_count=50)


@pytest.fixture
def broadcaster():
    return Broadcaster(on_stall=pytest.fail)


@pytest.fixture
def mailbox(broadcaster):
    mailbox = Mailbox(MailboxPolicy(8, 8, "drop", everything), broadcaster.fetch)
    broadcaster.subscribe(mailbox)
    return mailbox


def test_a_lone_event_wakes_the_consumer_at_once_and_a_burst_wakes_it_once(broadcaster, mailbox):
    rings = []
    assert mailbox.poll(rings.append) is None
    for text in "abc":
        mailbox.put_live(Token(text=text), broadcaster)
        assert len(rings) == 1
    assert [event.text for event in mailbox.poll(rings.append)] == list("abc")


def test_a_consumer_that_never_reads_holds_its_capacity_and_one_gap(broadcaster, mailbox):
    for _ in range(10_000):
        broadcaster.send_live(Token(text="x"), CancelToken())
    broadcaster.end(outcome := Completed(output=""))
    assert list(mailbox) == [*[Token(text="x")] * 8, LiveGap(dropped=9_992), outcome]


def test_a_consumer_that_may_lose_nothing_gets_more_than_its_queue_holds(broadcaster):
    mailbox = Mailbox(MailboxPolicy(2, None, "block", everything), broadcaster.fetch)
    broadcaster.subscribe(mailbox)
    mailbox.backpressure.lift()  # As when its reader calls `result()` in the middle of its loop.
    sent = []
    for seq in range(1, 400, 2):
        sent += [Token(text=str(seq)), RunStarted(seq=seq), RunStarted(seq=seq + 1)]
        broadcaster.send_live(sent[-3], CancelToken())
        broadcaster.send_durable(sent[-2:])
    broadcaster.end(outcome := Completed(output=""))
    assert list(mailbox) == [*sent, outcome]


def test_any_other_reason_outranks_lagging(broadcaster, mailbox):
    broadcaster.send_durable([RunStarted(seq=seq) for seq in range(1, 20)])
    mailbox.disconnect(DisconnectReason.THREAD_DELETED)
    assert list(mailbox)[-1] == Disconnected(last_seq=8, reason=DisconnectReason.THREAD_DELETED)
