"""What a broker can do to a source besides being down."""

import base64
import gzip
import json
import signal

import msgspec
import pytest

from forebay.admin.client import flush_collector
from forebay.admin.problems import problems
from forebay.admin.status import Status
from forebay.admin.summary import summary
from forebay.config.sources import SourceSettings
from forebay.errors import BadSettings
from forebay.intake.sources import prepare_check, vet_source
from support.admin import metrics, status
from support.collector import forebay
from support.kafka import Kafka
from support.nats import Nats
from support.rules import delivered, numbered, numbers
from support.servers import wait_until

# The mock makes a group wait for almost a session's timeout whenever its members change.
CLASSIC = "?group=readers&session.timeout.ms=2000&heartbeat.interval.ms=200"
NEWER = "?group=readers&group.protocol=consumer"
LAG = "forebay_source_lag_messages{source=feed}"
MISSED = "forebay_source_missed_messages_total{source=feed}"


@pytest.fixture
def kafka(tmp_path):
    with Kafka(tmp_path, mock=True) as server:
        server.control("set_group_consumer_heartbeat_interval_ms", 200)
        yield server


@pytest.fixture
def read(serve):
    return lambda url, *more, **options: serve(
        "--from", f"feed={url}", "--processes", 1, *more, **options
    )


def wait_for_events(collector, count):
    wait_until(lambda: len(delivered(collector)) >= count, f"{count} events", 30)


@pytest.mark.parametrize("options", [CLASSIC, NEWER], ids=["classic", "consumer"])
def test_a_topic_made_anew_between_runs_is_read_from_its_start(kafka, read, options):
    topic, sent = kafka.new_topic(partitions=3), 0

    def publish_and_read(counts):
        nonlocal sent
        for partition, count in enumerate(counts):
            kafka.publish(topic, numbered(sent, sent := sent + count), partition=partition)
        collector = read(kafka.url(topic) + options)
        wait_for_events(collector, sent)
        assert status(collector)["duplicates"] == 0
        collector.stop()
        return collector

    publish_and_read([10, 10, 10])
    # Commits outlive a topic that is deleted while its readers are in the group.
    commits = kafka.commits(topic, "readers")
    kafka.make_anew(topic, 3)
    kafka.commit(topic, "heirs", commits)
    options = options.replace("readers", "heirs")
    collector = publish_and_read([15, 3, 9])  # past the old offset, short of it, and one short
    assert collector.log.count("made anew") == 3
    assert "made anew" not in publish_and_read([1, 0, 0]).log
    assert numbers(collector.events()) == list(range(sent))


def test_a_topic_made_anew_under_a_running_reader_is_read_from_its_start(kafka, read):
    topic = kafka.new_topic(partitions=1)
    kafka.publish(topic, numbered(0, 100))
    collector = read(kafka.url(topic))
    wait_until(lambda: delivered(collector) and kafka.committed(topic, f"forebay-{topic}") == 100)
    [intake] = collector.children("intake")
    intake.send_signal(signal.SIGSTOP)
    kafka.make_anew(topic, 1)
    kafka.publish(topic, numbered(100, 250))
    intake.send_signal(signal.SIGCONT)
    wait_for_events(collector, 250)
    collector.stop()
    assert numbers(collector.events()) == list(range(250))


def test_expired_kafka_messages_are_counted_once_and_the_rest_are_read(kafka, read):
    topic = kafka.new_topic(partitions=2)
    url = kafka.url(topic) + NEWER + "&auto.offset.reset=latest"
    kafka.publish(topic, [b'{"n":-1}'], partition=0)
    collector = read(url)
    wait_until(lambda: LAG in metrics(collector))
    for partition in range(2):
        kafka.publish(topic, numbered(partition, partition + 1), partition=partition)
    wait_for_events(collector, 2)
    collector.stop()
    for n in range(2, 10):
        kafka.publish(topic, numbered(n, n + 1), partition=0)
    kafka.expire(topic, 0, before=7)
    kafka.expire(topic, 1, before=1)  # only what was read

    collector = read(url)
    wait_for_events(collector, 5)
    wait_until(lambda: metrics(collector).get(MISSED) == 5, seconds=20)
    found = status(collector)
    assert found["state"] == "degraded"
    [finding] = found["findings"]
    assert finding["what"] == "Source feed missed 5 messages, which its broker had removed."
    collector.stop()
    assert collector.log.count("removed up to 5 messages") == 1
    assert numbers(collector.events()) == [0, 1, 7, 8, 9]


def test_one_unreachable_broker_of_three_is_named_and_the_others_are_read(read, tmp_path):
    with Kafka(tmp_path, mock=True, brokers=3) as kafka:
        topic = kafka.new_topic(partitions=3)
        kafka.control("coordinator_set", "group", "readers", 1)
        for partition in range(3):
            kafka.control("partition_set_leader", topic, partition, partition + 1)
            kafka.publish(topic, numbered(partition, partition + 1), partition=partition)
        kafka.control("broker_set_down", 3)
        collector = read(kafka.url(topic) + CLASSIC)
        assert "partition 2" in wait_until(lambda: status(collector)["sources"]["feed"], seconds=30)
        assert status(collector)["state"] == "degraded"
        wait_for_events(collector, 2)
        kafka.control("broker_set_up", 3)
        wait_for_events(collector, 3)
        wait_until(lambda: not status(collector)["sources"]["feed"])
        assert status(collector)["duplicates"] == 0
        collector.stop()
    assert "partition 2" in collector.log


@pytest.mark.parametrize("kind", ["kafka", "nats"])
def test_lag_is_what_the_spool_has_no_room_for(kind, request, read, tmp_path):
    server = request.getfixturevalue(kind)
    topic = server.new_topic() if kind == "kafka" else server.new_subject()
    server.publish(topic, [b'{"pad":"%b"}' % (b"x" * 1000)] * 400)
    (tmp_path / "lake").write_text("in the way")
    collector = read(server.url(topic), "--max-spool", "256KiB", "--to", "lake")
    wait_until(lambda: "spool" in (status(collector)["sources"]["feed"] or ""))
    stored = status(collector)["events"]["events"]
    wait_until(lambda: metrics(collector).get(LAG) == 400 - stored, "the lag", 10)
    found = msgspec.convert(status(collector), Status)
    assert ("source", f"feed: failing, {400 - stored} behind") in summary(found)
    assert "messages behind" not in "".join(found.problems)
    found.source_lag["feed"] += 100_000
    told = [finding.what for finding in problems(found, None)]
    assert f"Source feed is {100_400 - stored:,} messages behind." in told
    (tmp_path / "lake").unlink()
    flush_collector(collector.spool)  # sooner than its next try
    wait_until(lambda: metrics(collector).get(LAG) == 0, seconds=20)


def test_json_behind_schema_registrys_prefix_is_stored_and_avro_is_kept_whole(kafka, read):
    prefix = b"\0" + (123).to_bytes(4)
    avro, zipped = prefix + b"\x0ca\\xffb\xff\x02", gzip.compress(b'{"n":9}')
    topic = kafka.new_topic(partitions=1)
    kafka.publish(topic, [prefix + event for event in numbered(0, 2)])
    collector = read(kafka.url(topic))
    wait_for_events(collector, 2)
    others = [avro, zipped, prefix + b'{"n":', '{"n":4}'.encode("utf-32-be")]
    kafka.publish(topic, [prefix + b' {"n":2,"x":NaN}', b'{"n":3}', *others])
    wait_for_events(collector, 5)
    collector.stop()
    assert numbers(collector.events()) == list(range(5))
    letters = {
        base64.b64decode(letter["base64"]): letter for letter in collector.events("dead_letters")
    }
    assert "prefix (schema 123) there is Avro, protobuf" in letters[avro]["reason"]
    assert "gzip" in letters[zipped]["reason"]
    assert "not valid JSON" in letters[others[2]]["reason"]


def test_a_binary_message_is_not_kept_where_it_may_hold_a_redacted_value(nats, read):
    subject = nats.new_subject()
    nats.publish(subject, [b"\x0a\x044711", b"{}"])
    collector = read(nats.url(subject), config='streams.events.redact = ["pin"]')
    wait_for_events(collector, 1)
    collector.stop()
    [letter] = collector.events("dead_letters")
    assert (letter["text"], "base64" in letter) == ("", False)


def test_messages_follow_routes_and_their_targets_redaction(nats, read):
    subject = nats.new_subject()
    nats.publish(subject, [b"\x0a\x044711", b'{"pin":1}', b'{"n":2}'])
    config = """
        streams.events.routes = [{where = {pin = {present = true}}, to = "cards"}]
        streams.cards.redact = ["pin"]"""
    collector = read(nats.url(subject), config=config)
    wait_for_events(collector, 1)
    collector.stop()
    assert (collector.events(), collector.events("cards")) == ([{"n": 2}], [{"pin": "[redacted]"}])
    assert [letter["text"] for letter in collector.events("dead_letters")] == [""]


def add_consumer(nats, stream, **config):
    """With any field that the server knows. Returns the URL that reads through it."""
    config = {"durable_name": "mine", "ack_policy": "explicit", "filter_subject": stream} | config
    request = json.dumps({"stream_name": stream, "config": config}).encode()
    subject = f"$JS.API.CONSUMER.DURABLE.CREATE.{stream}.mine"
    assert "error" not in json.loads(nats.run(lambda js: js._nc.request(subject, request, 30)).data)
    return nats.url(stream) + "?group=mine"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"max_deliver": 1}, "max_deliver"),
        ({"filter_subject": ""}, "no subject filter"),
        ({"headers_only": True}, "headers_only"),
        ({"deliver_policy": "last_per_subject"}, "last_per_subject"),
        ({"inactive_threshold": 10**12}, "inactive_threshold"),
        ({"mem_storage": True}, "mem_storage"),
    ],
)
def test_a_consumer_that_would_lose_or_add_messages_is_refused(nats, config, words):
    source = SourceSettings(url=add_consumer(nats, nats.new_subject(), **config))
    with pytest.raises(BadSettings, match=words):
        prepare_check("feed", source)()
    with pytest.raises(BadSettings, match=f"source feed: the consumer mine has .*{words}"):
        vet_source("feed", source)


def test_such_a_consumer_stops_the_start_and_gives_up_no_message(nats, tmp_path):
    subject = nats.new_subject()
    url = add_consumer(nats, subject, max_deliver=1)
    nats.publish(subject, numbered(0, 3))
    addresses = "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"
    result = forebay("serve", "--from", url, *addresses, cwd=tmp_path)
    assert (result.returncode, "max_deliver" in result.stderr) == (2, True)
    assert nats.run(lambda js: js.consumer_info(subject, "mine")).num_pending == 3


@pytest.mark.parametrize("filtered", [False, True])
def test_a_consumers_limits_are_kept_and_what_expired_is_counted(nats, read, filtered):
    name = f"limited-{filtered}"
    subjects = [name, f"{name}.other"] if filtered else [name]
    nats.run(lambda js: js.add_stream(name=name, subjects=subjects, max_msgs=10))
    limits = {"max_batch": 3, "max_bytes": 10_000, "max_expires": 10**8}
    url = add_consumer(nats, name, filter_subject=name * filtered, **limits)
    nats.publish(name, numbered(0, 25))
    collector = read(url)
    wait_for_events(collector, 10)
    for n in range(25, 31):  # other subjects come and go, and nothing of ours is lost
        nats.publish(subjects[-1], [b"{}"] * 8 * filtered)
        nats.publish(name, numbered(n, n + 1))
        wait_for_events(collector, n - 14)
    wait_until(lambda: metrics(collector).get(LAG) == 0, seconds=20)
    assert metrics(collector)[MISSED] == 15
    collector.stop()
    assert numbers(collector.events()) == list(range(15, 31))


def test_a_user_who_may_not_ask_about_the_stream_can_read(read, tmp_path):
    denied = 'permissions: {publish: {deny: ["$JS.API.STREAM.INFO.>"]}}'
    config = tmp_path / "nats.conf"
    config.write_text(f"authorization {{users: [{{user: a, password: b, {denied}}}]}}")
    with Nats(tmp_path / "nats", "-c", config, user="a", password="b") as nats:
        subject = nats.new_subject()
        nats.publish(subject, numbered(0, 3))
        collector = read(nats.url(subject).replace("//", "//a:b@"))
        wait_for_events(collector, 3)
        collector.stop()
    assert "error" not in collector.log


def test_a_nats_stream_made_anew_under_a_running_reader_is_read_from_its_start(nats, read):
    subject = nats.new_subject()
    nats.publish(subject, numbered(0, 10))
    collector = read(nats.url(subject))
    wait_for_events(collector, 10)
    [intake] = collector.children("intake")
    intake.send_signal(signal.SIGSTOP)
    nats.run(lambda js: js.delete_stream(subject))
    nats.run(lambda js: js.add_stream(name=subject, subjects=[subject]))
    nats.publish(subject, numbered(10, 25))
    intake.send_signal(signal.SIGCONT)
    wait_for_events(collector, 25)
    assert metrics(collector).get(MISSED, 0) == 0
    collector.stop()
    assert numbers(collector.events()) == list(range(25))
