"""These spellings are the first release's. Its pods and gateways meet ours during an upgrade."""

import json

from modelserver_core.protocol import internal


def test_load_report_keeps_its_keys():
    report = {
        "requests": 1,
        "begun": 2,
        "slots": 3,
        "cache_tokens": 4,
        "prefixes": ["0000abcd"],
        "prefixes_seen": 5,
        "shards": [["worker:1", 0, 7]],
        "trouble": "No key.",
    }
    load = internal.Load.model_validate_json(json.dumps(report))
    assert load.upstream_error == "No key."
    later_keys = {"finished": 0, "server_errors": 0, "first_token_counts": [], "engine_restarts": 0}
    later_keys["description"] = None
    assert json.loads(load.model_dump_json()) == report | later_keys


def test_checkpoint_keeps_its_form():
    checkpoint = internal.Checkpoint("frame", length=12, tokens=7, payload=b'["Token",0,5]')
    assert bytes(checkpoint) == b':frame 12 7 ["Token",0,5]\n\n'
    assert internal.parse_checkpoint(b':frame 12 7 ["Token",0,5]') == checkpoint


def test_resume_envelope_keeps_its_keys():
    envelope = internal.envelope(identity=b'{"id":"a"}', engine_events=b"1,2,", frames=2)
    assert json.loads(envelope) == {"version": 1, "opening": {"id": "a"}, "frames": 2, "events": [1, 2]}


def test_headers_keep_their_names():
    assert internal.TOKEN_HEADER == "x-modelserver-peer"
    assert internal.RESUME_HEADER == "x-modelserver-resume"
    assert internal.PREFIX_HEADER == "x-modelserver-prefix"
    assert internal.USED_TOKENS_HEADER == "x-modelserver-tokens"
    assert internal.RESUMABLE_HEADER == "x-modelserver-trail"
    assert internal.RETRY_HEADER == "x-modelserver-retry"
