"""E-mail addresses, session ids and tokens in page names reach no state and no output."""

import json
import random
import string
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import pagecast as api  # `pagecast` is the fixture that runs the command.
from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.faust import relay
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.engines.kafka.loader import _encode_json
from pagecast.stream.formats.identifiers import replace_identifiers
from pagecast.stream.formats.parser import Parser
from pagecast.stream.sources.deduplication import Fingerprint

NOW_S = 1_798_761_600
UUID = "3f2a9c1b-7e4d-4a6b-9c0d-5e8f1a2b3c4d"
SHA1 = "9fceb02d0ae598e95dc970b74767f19372d61af8"
SHA256 = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
REPLACED = {
    "/users/ann@example.org": "/users/(email)",
    "/users/ann.lee+news%40mail.example.co.uk/settings": "/users/(email)/settings",
    "/u/ann%2540example%2Eorg": "/u/(email)",
    "/u/ann@163.com,bob@example.org": "/u/(email),(email)",
    "/u/jörg@bücher.example": "/u/(email)",
    "/u/ann@example.org.html": "/u/(email)",
    "Inbox - ann@example.org": "Inbox - (email)",
    "/cart;PHPSESSID=k3j4h5g6f7d8s9a0q1w2e3r4t5": "/cart;PHPSESSID=(session)",
    "/cart%3Bjsessionid%3D1A530637289A03B0.node1": "/cart%3Bjsessionid%3D(session)",
    "/cart;sid=8f3k2j1h/view": "/cart;sid=(session)/view",
    "/(S(lit3py55t21z5v55vlm25s55))/order.aspx": "/(session)/order.aspx",
    "/shop/(X(1)S(lit3py55t21z5v55vlm25s55)F(Zk-3v_9))/order.aspx": "/shop/(session)/order.aspx",
    f"/session/{UUID}": "/session/(session)",
    f"/reset/{UUID}": "/reset/(token)",
    f"/password/reset/{SHA1}": "/password/reset/(token)",
    "/accounts/reset/MQ/c3k2ab-0f1e2d3c4b5a69788796a5b4c3d2e1f0/done": "/accounts/reset/MQ/(token)/done",
    "/reset-password/abc123def456": "/reset-password/(token)",
    "/password_resets/Zk3v9QpLx7Tb2WmN8cRy4H/edit": "/password_resets/(token)/edit",
    "/account_activations/Zk3v9QpL": "/account_activations/(token)",
    "/resetPassword/Zk3v9QpL": "/resetPassword/(token)",
    "/invitations/xK9mPq/accept": "/invitations/(token)/accept",
    "/magic-link/q8Zr-T2_vLx0": "/magic-link/(token)",
    "/verify-email/483920": "/verify-email/(token)",
    "/file&access_token=abc": "/file&access_token=(token)",
    "/go/eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln": "/go/(token)",
    "/s/Zk3v9QpLx7Tb2WmN8cRy4HdF6jUa1sEo": "/s/(token)",
    f"/download/{SHA256}": "/download/(token)",
}
KEPT = [
    *("/", "/@writer/a-title", "/@first.last/a-title", "/@ann@mastodon.social", "/wiki/Folding@home", "/logo@2x"),
    *("/logo@2x.png", "/package/react@18.2.0", "/npm/vue@3.5.0-beta.rc/dist", "/app@latest.js", "/maps/@37.77,-122.41"),
    *("/dp/B08N5WRWNW", "/product/12345678", "/@writer/a-long-title-about-forecasting-3f2a9c1b7e4d", "/2027/01/07/x"),
    *(f"/product/{UUID}", f"/repo/commit/{SHA1}", f"/tx/0x{SHA256}", f"/Meeting-Notes-{UUID.replace('-', '')}"),
    *("/track/4uLU6hMCjMI75M1A2tKUQC", "/watch/dQw4w9WgXcQ", "/wiki/List_of_Nobel_laureates_in_Physiology_or_Medicine"),
    *("/wiki/Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch", "/wiki/" + "%E6%97%A5%E6%9C%AC" * 9),
    *("/api/AbstractSingletonProxyFactoryBeanConfigurationV2", "/tv/samsung-ue55tu7020kxxu-4k-uhd-hdr10-smart-tv-2020"),
    *("/reset-password", "/password/reset/complete", "/blog/how-to-reset/12345678", "/docs/auth/oauth2-with-pkce"),
    *("/docs/token/erc721", "/docs/token/erc1155", "/conference/sessions/104233"),
    *("/sessions/2027-01-07", "/login/oauth2/callback", "/author/12345678", "/Factory Reset Guide/12345678"),
    *("/list;page=2", "/wiki/(What's_the_Story)_Morning_Glory", "Zk3v9QpLx7Tb2WmN8cRy4HdF6jUa1sEo"),
]
SECRETS = {
    "/users/ann@example.org": "ann@example",
    "/cart;PHPSESSID=k3j4h5g6f7d8s9a0": "k3j4h5g6f7d8s9a0",
    "/reset/Zk3v9QpLx7Tb": "Zk3v9QpLx7Tb",
}


def find_secrets(data):
    """Return the values of `SECRETS` that occur in the bytes `data`."""
    return [secret for secret in SECRETS.values() if secret.encode() in data]


def encode_events(pages, time):
    """Return a JSON raw event at `time` for each of `pages`."""
    return [json.dumps({"page": page, "time": time}).encode() for page in pages]


def create_counts(views_by_page):
    """Return a frame of 30 daily counts for each page, with the constant views of `views_by_page`."""
    days = [date(2027, 1, 1) + timedelta(day) for day in range(30)]
    rows = [(page, day, views) for day in days for page, views in views_by_page.items()]
    return pl.DataFrame(rows, schema=["page", "time", "views"], orient="row")


@pytest.mark.parametrize(("page", "expected"), [*REPLACED.items(), *zip(KEPT, KEPT, strict=True)])
def test_replacement_is_exact_and_idempotent(page, expected):
    """Each name gives its expected replacement, which a second pass leaves unchanged."""
    assert replace_identifiers(pl.Series([page, None, expected])).to_list() == [expected, None, expected]


@pytest.mark.parametrize(("prefix", "length"), [("/reset/", 20), ("/s/", 43)])
def test_random_base64_tokens_are_replaced(prefix, length):
    """At least 99% of random tokens are replaced."""
    generator = random.Random(0)
    alphabet = string.ascii_letters + string.digits + "-_"
    pages = pl.Series([prefix + "".join(generator.choices(alphabet, k=length)) for _ in range(1000)])
    assert (replace_identifiers(pages) == f"{prefix}(token)").sum() >= 990


@pytest.mark.parametrize("keep", ["identifiers", "all"])
def test_keep_disables_replacement(totals, keep):
    """`keep` preserves the original names."""
    content = b"\n".join(encode_events(SECRETS, NOW_S))
    assert totals(content) == {"/users/(email)": 1, "/cart;PHPSESSID=(session)": 1, "/reset/(token)": 1}
    assert totals(content, keep=keep) == dict.fromkeys(SECRETS, 1)


def test_kept_query_parameter_is_replaced(totals):
    """An identifier in a kept query parameter is replaced too."""
    assert totals(encode_events(["/a?u=ann%40example.org"], NOW_S)[0], keep="?u") == {"/a?u=(email)": 1}


def test_patterns_match_placeholder_and_original(totals):
    """`exclude` matches a name both after and before replacement."""
    content = b"\n".join(encode_events(SECRETS, NOW_S))
    assert totals(content, exclude=["/reset/(token)", "*@example.org"]) == {"/cart;PHPSESSID=(session)": 1}


@pytest.mark.parametrize("keep", [[], ["--keep", "identifiers"]])
def test_run_writes_identifiers_only_if_kept(pagecast, keep):
    """The state and output files have identifiers only with `--keep identifiers`, and the log never does."""
    lines = [
        line for minute in range(60) for line in encode_events([*SECRETS, "/@writer/a-title"], NOW_S + 60 * minute)
    ]
    Path("events.jsonl").write_bytes(b"\n".join([*lines, *encode_events(SECRETS, "never")]))
    result = pagecast("run", "events.jsonl", "--state", "state", "--out", "out", *keep)
    expected = list(SECRETS.values()) if keep else []
    state = b"".join(path.read_bytes() for path in Path("state").iterdir())
    assert find_secrets(state) == expected
    assert find_secrets(Path("out/forecasts.jsonl").read_bytes()) == expected
    assert find_secrets(Path("out/rejected.jsonl").read_bytes()) == expected
    assert not find_secrets((result.stdout + result.stderr).encode())
    assert "/@writer/a-title" in Path("out/forecasts.jsonl").read_text()


def test_faust_relay_and_send_have_no_identifiers():
    """Encoded Kafka messages have placeholders, also for rejected and filtered records."""
    values = [*encode_events(SECRETS, NOW_S), *encode_events(SECRETS, "never")]
    values += [json.dumps({"page": page, "status": 404}).encode() for page in SECRETS]
    records = Decoder(SimpleNamespace(registry_settings=None), Settings()).decode_values(
        values, np.arange(9), lambda _: NOW_S
    )
    for encoded in relay.encode_relay_records(records, 0, 1, 0, NOW_S * 1000), _encode_json(records[:3]):
        data = b"".join(encoded)
        assert b"/reset/(token)" in data
        assert not find_secrets(data)


def test_column_list_in_error_is_redacted(totals):
    """An error that lists the columns of a wide table has placeholders."""
    with pytest.raises(api.PagecastError, match=r"It has 'date.+/users/\(email\)") as caught:
        totals(",".join(["date", *SECRETS]) + "\n2027-01-01,1,2,3\n", views_field="visits")
    assert not find_secrets(str(caught.value).encode())


def test_cell_values_in_error_are_redacted():
    """A cast error does not quote identifiers from the cells."""
    frame = create_counts(dict.fromkeys(SECRETS, 1)).with_columns(views="page")
    with pytest.raises(api.PagecastError, match="views numbers") as caught:
        api.Forecaster().update(frame)
    assert not find_secrets(str(caught.value).encode())


def test_merged_counts_are_summed(totals):
    """Counts whose pages get the same placeholder are summed."""
    frame = create_counts({"/u/ann@example.org": 60, "/u/bob@example.org": 40})
    merged = create_counts({"/u/(email)": 100})
    assert totals(frame.write_csv()) == {"/u/(email)": 3000}
    assert totals(frame.pivot("page", index="time").write_csv()) == {"/u/(email)": 3000}
    assert api.read(frame).equals(api.read(merged))
    assert api.forecast(frame).equals(api.forecast(merged))
    assert set(api.forecast(frame, keep="identifiers")["page"]) == set(frame["page"])


def test_merged_counts_are_not_a_repeated_hour():
    """Two pages that merge are not read as two occurrences of an hour that DST repeats."""
    frame = pl.DataFrame({"page": ["/u/ann@example.org", "/u/bob@example.org"], "time": "2026-10-25 02:00", "views": 1})
    assert api.read(frame, timezone="Europe/Berlin", step="1h")["views"].to_list() == [2]


def test_forecaster_learns_merged_rows(tmp_path):
    """A `Forecaster` fits the sum of merged pages, and saves no identifier."""
    frame = create_counts({"/users/ann@example.org": 60, "/users/bob@example.org": 40})
    forecaster = api.Forecaster()
    reference = api.Forecaster()
    assert forecaster.update(frame).select(frame.columns).equals(frame)
    reference.update(create_counts({"/users/(email)": 100}))
    assert forecaster.forecast().equals(reference.forecast())
    forecaster.save(tmp_path / "model")
    assert not find_secrets((tmp_path / "model").read_bytes())


def test_fingerprint_equals_that_of_version_0_1():
    """The expected digest was computed by version 0.1. If it changed, a restart would count the file again."""
    pages = [*SECRETS, "/a;jsessionid=1A530637289A03B0", "/b/?c=d"]
    fingerprint = Fingerprint()
    parser = Parser("file", Settings(), defer_inference=True)
    fingerprint.add_records(parser.parse_chunk(b"\n".join(encode_events(pages, NOW_S)), is_last=True))
    assert fingerprint.digest == "6e54ffafdc954213b7d4830fc00a8d24"
