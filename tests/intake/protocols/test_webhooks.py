"""Signed by the makers' own libraries, or checked against the example in their documentation."""

import base64
import gzip
import hmac
import json
import time
import tracemalloc
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
import standardwebhooks
import stripe
from slack_sdk.signature import SignatureVerifier

from forebay import standard_webhooks
from forebay.config import load_settings
from forebay.errors import BadSettings
from forebay.intake.events.single import parse_single
from forebay.intake.protocols.webhooks.forms import parse_form
from support.collector import forebay
from support.servers import wait_until
from support.wire import Intake, in_a_loop, post

SECRET = "whsec_" + base64.b64encode(b"the first secret key").decode()
OTHER = "whsec_" + base64.b64encode(b"another, for a rotation").decode()
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
BODY = b'{\n "id": "d1", "event_id": "d1", "type": "paid", "name": "Zo\xc3\xab"\n}'


def github(body, secret=SECRET, at=None, id="d1"):
    signature = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    return {"X-Hub-Signature-256": signature, "X-GitHub-Event": "paid", "X-GitHub-Delivery": id}


def shopify(body, secret=SECRET, at=None):
    digest = base64.b64encode(hmac.new(secret.encode(), body, "sha256").digest()).decode()
    return {
        "X-Shopify-Hmac-Sha256": digest,
        "X-Shopify-Topic": "paid",
        "X-Shopify-Webhook-Id": "d1",
    }


def by_stripe(body, secret=SECRET, at=None):
    sign = stripe.WebhookSignature.generate_signature_header
    return {"Stripe-Signature": sign(body.decode(), secret, int(at or time.time()))}


def slack(body, secret=SECRET, at=None):
    timestamp = str(int(at or time.time()))
    signature = SignatureVerifier(secret).generate_signature(timestamp=timestamp, body=body)
    return {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": timestamp}


def standard(body, secret=SECRET, at=None):
    moment = datetime.fromtimestamp(int(at or time.time()), UTC)
    return {
        "Webhook-Signature": standardwebhooks.Webhook(secret).sign("d1", moment, body.decode()),
        "Webhook-Timestamp": str(int(moment.timestamp())),
        "Webhook-Id": "d1",
    }


SIGNERS = {
    "github": github,
    "shopify": shopify,
    "stripe": by_stripe,
    "slack": slack,
    "standard": standard,
}
each = pytest.mark.parametrize(("kind", "sign"), SIGNERS.items(), ids=SIGNERS)


def intake_for(kind, given=None, **webhook):
    webhooks = {"hook": {"kind": kind, "secret": SECRET} | webhook}
    return Intake(load_settings({"spool": "unused", "webhooks": webhooks} | (given or {})))


async def send(intake, body, headers, path=b"/webhooks/hook"):
    lines = [f"{name}: {value}".encode() for name, value in headers.items()]
    [reply] = (await intake.converse(post(body, *lines, path=path))).replies
    return reply


async def refusal(intake, body, headers, **options):
    reply = await send(intake, body, headers, **options)
    assert not intake.stored
    return reply.status, reply.json["code"]


@each
@in_a_loop
async def test_a_delivery_keeps_its_type_and_id_and_needs_no_token(kind, sign):
    intake = intake_for(kind, {"token": ["a-token"]}, secret=[OTHER, SECRET])
    for secret, at in (SECRET, None), (OTHER, time.time() - 240):
        assert (await send(intake, BODY, sign(BODY, secret, at))).status == 200
    first, again = intake.stored
    assert json.loads(first.data) == json.loads(BODY)
    assert (first.stream, first.source, first.meta) == ("hook", "hook", '{"type":"paid","id":"d1"}')
    assert first.keys == again.keys != b""


@each
@in_a_loop
async def test_a_bad_signature_is_refused_before_the_body_is_read(kind, sign):
    intake, wrong = intake_for(kind), (401, "signature_wrong")
    headers = sign(BODY)
    signature = next(iter(headers))
    assert await refusal(intake, BODY, {}) == (401, "signature_missing")
    assert await refusal(intake, BODY, sign(BODY, OTHER)) == wrong
    assert await refusal(intake, BODY.replace(b" ", b"\t"), headers) == wrong
    assert await refusal(intake, b"no gzip", headers | {"Content-Encoding": "gzip"}) == wrong
    for odd in "é", "t=,v1=", "t=²,v1=0", "t=" + "9" * 5000, "v1,", headers[signature][:-2]:
        assert await refusal(intake, BODY, headers | {signature: odd}) == wrong
    assert await refusal(intake, b"{", sign(b"{")) == (400, "invalid_json")
    assert await refusal(intake, b"[{}]", sign(b"[{}]")) == (400, "not_an_object")


@pytest.mark.parametrize("kind", ["stripe", "slack", "standard"])
@in_a_loop
async def test_a_stale_signature_is_refused(kind):
    for shift in -360, 360:
        headers = SIGNERS[kind](BODY, at=time.time() + shift)
        assert await refusal(intake_for(kind), BODY, headers) == (401, "signature_stale")
        assert (await send(intake_for(kind, tolerance="10m"), BODY, headers)).status == 200


@in_a_loop
async def test_a_sender_may_sign_with_two_secrets():
    now = time.time()
    old, new = (by_stripe(BODY, secret, now)["Stripe-Signature"] for secret in (OTHER, SECRET))
    both = {"Stripe-Signature": f"{old},v0=00,{new.partition(',')[2]}"}
    assert (await send(intake_for("stripe"), BODY, both)).status == 200
    old, new = (standard(BODY, secret, now) for secret in (OTHER, SECRET))
    new["Webhook-Signature"] = f"v1a,AA== {old['Webhook-Signature']} {new['Webhook-Signature']}"
    svix = {name.replace("Webhook", "Svix"): value for name, value in new.items()}
    intake = intake_for("standard")
    assert [(await send(intake, BODY, headers)).status for headers in (new, svix)] == [200, 200]
    assert intake.stored[0].keys == intake.stored[1].keys


@in_a_loop
async def test_shopifys_events_have_header_names_of_their_own():
    intake = intake_for("shopify")
    headers = {name.removeprefix("X-"): value for name, value in shopify(BODY).items()}
    assert (await send(intake, BODY, headers | {"Shopify-Action": "update"})).status == 200
    assert json.loads(intake.stored[0].meta) == {"type": "paid", "action": "update", "id": "d1"}


@in_a_loop
async def test_the_example_in_githubs_documentation_passes_the_check():
    digest = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    intake = intake_for("github", secret="It's a Secret to Everybody")
    headers = {"X-Hub-Signature-256": f"sha256={digest}"}
    assert await refusal(intake, b"Hello, World!", headers) == (400, "invalid_json")


def test_what_forebay_signs_passes_the_standards_own_library():
    now = int(time.time())
    signature = standard_webhooks.signature(standard_webhooks.key_of(SECRET), "a", now, b"{}")
    headers = {"webhook-id": "a", "webhook-timestamp": str(now), "webhook-signature": signature}
    assert standardwebhooks.Webhook(SECRET).verify(b"{}", headers) == {}


@in_a_loop
async def test_a_remembered_head_lends_nothing_to_the_next_request():
    intake = intake_for("github")
    for id in "abcdefghijklmnopqrstuvwxyz":
        assert (await send(intake, BODY, github(BODY, id=id))).status == 200
        assert json.loads(intake.stored[-1].meta)["id"] == id
    assert len({stored.keys for stored in intake.stored}) == 26
    assert (await send(intake, BODY, {})).status == 401
    assert (await send(intake, BODY[::-1], github(BODY))).status == 401


@in_a_loop
async def test_forms_and_compressed_bodies_are_signed_as_they_were_sent():
    intake = intake_for("github")
    form, packed = urlencode({"payload": BODY}).encode(), gzip.compress(BODY)
    for body, more in (form, FORM), (BODY, FORM), (packed, {"Content-Encoding": "gzip"}):
        assert (await send(intake, body, github(body) | more)).status == 200
    assert list(map(json.loads, intake.events)) == [json.loads(BODY)] * 3
    intake.stored.clear()
    for body, code in (
        (b"", "bad_form"),
        (b"payload=%FF", "bad_text"),
        (b"payload=", "invalid_json"),
    ):
        assert await refusal(intake, body, github(body) | FORM) == (400, code)


def test_a_large_form_takes_little_more_memory_than_its_bytes():
    event = {"commits": [{"é": "a b+c%"}] * 15_000}
    form = urlencode({"payload": json.dumps(event, ensure_ascii=False)}).encode()
    tracemalloc.start()
    try:
        stored = parse_form(parse_single, form).data
        assert tracemalloc.get_traced_memory()[1] < 12 * len(form)
    finally:
        tracemalloc.stop()
    assert json.loads(stored) == event


@in_a_loop
async def test_slack_gets_its_challenge_back_and_nothing_is_stored():
    intake = intake_for("slack")
    body = b'{"token": "t", "challenge": "3eZ<", "type": "url_verification"}'
    assert await refusal(intake, body, slack(body, OTHER)) == (401, "signature_wrong")
    reply = await send(intake, body, slack(body))
    assert (reply.status, reply.json) == (200, {"challenge": "3eZ<"})
    assert (await send(intake, b"ssl_check=1&token=abc", FORM)).status == 200
    assert await refusal(intake, b"ssl_check=1&text=a", FORM) == (401, "signature_missing")


@in_a_loop
async def test_slacks_events_commands_and_interactions():
    intake = intake_for("slack")
    event = {"type": "event_callback", "event_id": "Ev1", "event": {"type": "app_mention"}}
    command = {"command": "/deploy", "text": "a b&é", "trigger_id": "1.2"}
    action = {"type": "block_actions", "trigger_id": "3.4"}
    token = {"token": "gIkuvaNzQIHg97ATvDxqgjtO"}
    for body, more in [
        (json.dumps(event | token), {}),
        (urlencode(command | token), FORM),
        (urlencode({"payload": json.dumps(action | token)}), FORM),
    ]:
        reply = await send(intake, body.encode(), slack(body.encode()) | more)
        assert (reply.status, reply.body) == (200, b"")
    hidden = {"token": "[redacted]"}
    assert list(map(json.loads, intake.events)) == [x | hidden for x in (event, command, action)]
    assert [json.loads(stored.meta) for stored in intake.stored] == [
        {"type": "app_mention", "id": "Ev1"},
        {"type": "/deploy", "id": "1.2"},
        {"type": "block_actions", "id": "3.4"},
    ]


@in_a_loop
async def test_a_delivery_without_an_id_is_never_dropped_and_no_secret_is_stored():
    intake, body = intake_for("stripe"), json.dumps({"id": 5, "note": SECRET}).encode()
    await send(intake, body, by_stripe(body))
    [stored] = intake.stored
    assert (json.loads(stored.data)["note"], stored.keys) == ("[redacted]", b"")


@in_a_loop
async def test_a_stranger_has_no_way_round_the_signature():
    missing = 401, "token_missing"
    anonymous = intake_for("github", {"allow_anonymous": True})
    for path in b"/events/hook", b"/collect/hook":
        assert await refusal(anonymous, b'{"data":[{}]}', {}, path=path) == missing
    assert (await send(anonymous, b"{}", {}, b"/events")).status == 200
    behind_a_tunnel = intake_for("github")
    assert await refusal(behind_a_tunnel, b"{}", {}, path=b"/events") == missing
    exposed = intake_for("github", {"listen": "0.0.0.0:0"})  # nothing listens in these tests
    exposed.server._router._settings.check_exposure()
    for path in b"/events", b"/collect":
        assert await refusal(exposed, b'{"data":[{}]}', {}, path=path) == missing
    assert (await send(exposed, BODY, github(BODY))).status == 200


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"kind": "gitlab", "secret": "s"}, "webhooks.hook.kind"),
        ({"secret": "s"}, "kind"),
        ({"kind": "github"}, "no secret"),
        ({"kind": "github", "secret": " "}, "no secret, or an empty one"),
        ({"kind": "github", "secret_env": "FOREBAY_UNSET"}, "FOREBAY_UNSET is not set"),
        ({"kind": "github", "secret_file": "absent"}, "cannot read the secret file"),
        ({"kind": "standard", "secret": "whsec_not base64"}, "whsec_ and base64"),
        ({"kind": "standard", "secret": "whsec_"}, "whsec_ and base64"),
        ({"kind": "github", "secret": "s", "tolerance": "1m"}, "signs no time"),
        ({"kind": "slack", "secret": "s", "tolerance": 0}, "refuse every delivery"),
        ({"kind": "slack", "secret": "s", "stream": "dead_letters"}, "cannot feed"),
        ({"kind": "slack", "secret": "s", "stream": "a/b"}, "stream name"),
    ],
)
def test_a_bad_table_is_named(table, cause):
    with pytest.raises(BadSettings, match=cause):
        load_settings({"webhooks": {"hook": table}})


def test_a_running_collector_follows_its_secrets_and_stores_a_redelivery_once(serve, tmp_path):
    def deliver(secret, id, body=BODY, name="code"):
        return collector.post(f"/webhooks/{name}", body, github(body, secret, id=id)).status

    (tmp_path / "secret").write_text(SECRET)
    (tmp_path / "schema.json").write_text('{"required": ["name"]}')
    config = '[webhooks.code]\nkind = "github"\nsecret_file = "secret"\n'
    rules = '[streams.code]\nredact = ["name"]\nschema = "schema.json"\n'
    collector = serve("--processes", 1, "--flush-interval", "0.1s", config=config + rules)
    assert f"{collector.url}/webhooks/code" in collector.log
    assert [deliver(SECRET, "a"), deliver(SECRET, "a"), deliver(OTHER, "b")] == [200, 200, 401]
    assert deliver(SECRET, "unnamed", b"{}") == 200
    (tmp_path / "secret").write_text(OTHER)
    wait_until(lambda: deliver(OTHER, "a") == 200, "the new secret")
    assert deliver(SECRET, "c") == 401
    wait_until(lambda: collector.rows("dead_letters"), "the dead letter")

    added = f'[webhooks.more]\nkind = "github"\nsecret = "{SECRET}"\nstream = "code"\n'
    (tmp_path / "forebay.toml").write_text(config + added)
    assert forebay("reload", cwd=tmp_path).returncode == 0
    assert forebay("replay", cwd=tmp_path).returncode == 0
    assert [deliver(OTHER, "unnamed", b"{}"), deliver(SECRET, "a", name="more")] == [200, 200]
    collector.stop()
    assert [
        (row["source"], json.loads(row["meta"])["id"], json.loads(row["data"]).get("name"))
        for row in collector.rows("code")
    ] == [("code", "a", "[redacted]"), ("code", "unnamed", None), ("more", "a", "Zoë")]
    assert SECRET not in collector.log
