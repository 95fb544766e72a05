"""The configuration file, and the files that it names."""

import math

import pytest

from foretell import ControlOptions, HotWord, ModelOptions, OptionError, TranscribeOptions
from foretell.services import access
from foretell.services.config import Access, Cluster, Limits, Scaling, ServerOptions
from foretell.services.config_file import read_config
from foretell.services.runtime.plan import Plan

KEY = "0123456789abcdef"
VERSION_1 = """
version = 1
host = "0.0.0.0"
grpc_port = 1
http_port = 2
front_doors = 2
log_calls = true

[vlm]

[asr]
model = "a/model"
precision = "fp32"
device = "cpu"
threads = 3
drafter = "mine.safetensors"
head = "a/head"
language_model = "a/lm"
replicas = 2
max_replicas = 4
target_load = 0.5
upscale_seconds = 1
downscale_seconds = 2
cpus = 1.5
gpus = 0.5
max_calls = 9
max_streams = 7

[limits]
message_bytes = 2_000_000
upload_bytes = 3_000_000
http_requests = 4
idle_seconds = 5
delay_seconds = 5.5
lag_seconds = 6
drain_seconds = 7
stall_seconds = 8

[access]
api_keys_file = "keys"
tls_certificate = "crt"
tls_key = "key"
origins = ["https://example.org"]
allow_anonymous = true
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_every_key_of_version_1_is_read(tmp_path, encoding):
    (tmp_path / "mine.safetensors").touch()
    (tmp_path / "a.toml").write_text(VERSION_1, encoding, newline="\r\n")
    options = read_config(tmp_path / "a.toml")
    assert (options.host, options.grpc_port, options.http_port) == ("0.0.0.0", 1, 2)
    assert ([*options.applications], options.front_doors, options.log_calls) == (["vlm", "asr"], 2, True)
    helpers = {"drafter": str(tmp_path / "mine.safetensors"), "head": "a/head", "language_model": "a/lm"}
    assert options.model_of("asr") == ModelOptions(
        model="a/model", precision="fp32", device="cpu", threads=3, **helpers
    )
    assert [*vars(options.scaling_of("asr")).values()] == [2, 4, 0.5, 1, 2, 1.5, 0.5, 9, 7]
    assert [*vars(options.limits).values()] == [2_000_000, 3_000_000, 4, 5, 5.5, 6, 7, 8]
    files = [str(tmp_path / name) for name in ("keys", "crt", "key")]
    assert [*vars(options.access).values()] == [*files, ("https://example.org",), True]
    assert (options.model_of("vlm"), options.scaling_of("vlm")) == (ModelOptions(), Scaling())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[asr]\nreplcas = 2", "asr.replcas is not a known key; did you mean replicas"),
        ("[limit]", "limit is not a known key; did you mean limits"),
        ("[limits]\nhost = 'a'", "limits.host is not a known key; there are message_bytes"),
        ("asr = true", "asr must be a table"),
        ("[asr]\nreplicas = '2'", "asr.replicas must be a number, not '2'"),
        ("[asr]\nthreads = true", "asr.threads must be a number"),
        ("[asr]\nprecision = 'int4'", "asr.precision must be one of"),
        ("[asr]\nreplicas = 3\nmax_replicas = 2", "asr.max_replicas must be between 3"),
        ("[asr]\nmodel = 3", "asr.model must be a string"),
        ("[tts]\nmax_streams = 3", "tts.max_streams applies only to asr"),
        ("[vlm]\nlanguage_model = 'a/lm'", "vlm.language_model applies only to asr"),
        ("[vla]\ndrafter = 'a'", "vla.drafter applies only to asr, vlm, tts"),
        ("[access]\nallow_anonymous = 'no'", "access.allow_anonymous must be true or false"),
        ("[limits]\nidle_seconds = nan", "limits.idle_seconds must be between"),
        ("[access]\norigins = 'https://a'", "access.origins must be a tuple or list"),
        ("[access]\norigins = ['https://a/']", "no path"),
        ("[access]\ntls_key = 'a'", "together"),
        ("[asr]\nlanguage = 'en'", "did you mean defaults.languages"),
        ("[vla]\nmax_action = 1", "did you mean limits.max_action"),
        ("[asr]\ndefaults = 'en'", r"asr.defaults must be a table"),
        (
            "[asr.defaults]\nlanguage = 'en'",
            "asr.defaults.language is not a known key; did you mean languages",
        ),
        ("[asr.defaults]\nlanguages = 'en, fr'", "asr.defaults.languages must be a code such as en"),
        ("[asr.defaults]\nhot_words = ['Ray:2']", 'asr.defaults.hot_words holds "word" or {text'),
        ("[asr.defaults]\nhot_words = [{text = 'a', weight = 11}]", "hot_words: a hot word's weight"),
        ("[asr.defaults]\nsplit_channels = true", "asr.defaults.split_channels cannot be set"),
        ("[asr.limits]\nidle_seconds = 1", "asr.limits cannot be set"),
        ("[vlm.defaults]\ntiles = 0", "vlm.defaults.tiles must be between 1 and 64"),
        ("[vla.defaults]\ndraft = 'none'\nearly_exit = 2", "vla.early_exit needs Jacobi iteration"),
        ("[vla.limits]\nhorizon = 2", "vla.limits.horizon is not a known key; there are max_action"),
        ("[vla.limits]\nmax_action = -1", "vla.limits.max_action must be between 0"),
        ("[vla.limits]\nmax_action = nan", "vla.limits.max_action must be between 0"),
        ("front_doors = 2", "0.0.0.0"),
        ("version = 2", "reads version 1"),
        ("host: a", "line 1"),
    ],
)
def test_a_fault_is_named(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(OptionError) as raised:
        read_config(tmp_path / "a.toml")
    assert str(raised.value).startswith(str(tmp_path)) and cause in str(raised.value)


def test_defaults_and_limits_reach_the_driver(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[asr.defaults]\nhot_words = [{text = 'Ray', weight = 2}]\n[vla.limits]\nmax_action = [0.5, inf]"
    )
    options = Plan.load(Plan(options=read_config(tmp_path / "a.toml")).dump()).options
    assert options.defaults_of("asr").apply(TranscribeOptions()).hot_words == (HotWord("Ray", 2),)
    assert options.defaults_of("vla").apply(ControlOptions()).max_action == (0.5, math.inf)


def test_an_empty_file_is_the_defaults(tmp_path):
    (tmp_path / "a.toml").touch()
    options = read_config(tmp_path / "a.toml")
    assert ([*options.applications], options.limits, options.access) == (["asr"], Limits(), Access())


def test_another_host_needs_keys_or_a_flag(tmp_path, caplog):
    (tmp_path / "keys").write_text(f"# robots\n{KEY}  # arm\n\n")
    with pytest.raises(OptionError, match="--allow-anonymous"):
        access.check(ServerOptions(host="0.0.0.0"))
    access.check(ServerOptions(host="0.0.0.0", access=Access(api_keys_file=str(tmp_path / "keys"))))
    assert ("no TLS" in caplog.text, "anyone" in caplog.text) == (True, False)
    access.check(ServerOptions(host="0.0.0.0", access=Access(allow_anonymous=True)))
    assert "anyone who can reach" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [("# none\n", "no key"), (f"{KEY}\nshort", "line 2"), (None, "cannot read")]
)
def test_a_bad_keys_file_lets_nobody_in(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(OptionError, match=cause) as raised:
        access.check(ServerOptions(access=Access(api_keys_file=str(tmp_path / "keys"))))
    assert "short" not in str(raised.value)


def test_a_bad_certificate_is_named(tmp_path):
    (path := tmp_path / "junk").write_text("junk")
    with pytest.raises(OptionError, match="not a PEM certificate"):
        access.check(ServerOptions(access=Access(tls_certificate=str(path), tls_key=str(path))))


@pytest.mark.parametrize("head", ["head:6379", "0.0.0.0:6379", "10.0.0.1", "10.0.0.1:80"])
def test_a_head_is_an_address_and_a_port(head):
    with pytest.raises(OptionError, match="IP:PORT"):
        Cluster(head=head, token_file="a")


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ('"1 GiB"', 1 << 30),
        ('"1.5gib"', 3 << 29),
        ('" 500\u00a0MB "', 500_000_000),
        ('"4096"', 4096),
        ("4_096", 4096),
    ],
)
def test_a_size_may_have_a_unit(tmp_path, value, size):
    (path := tmp_path / "a.toml").write_text(
        f'[limits]\nmessage_bytes = "2 MiB"\nupload_bytes = {value}', "utf-8"
    )
    limits = read_config(path).limits
    assert (limits.message_bytes, limits.upload_bytes) == (2 << 20, size)


@pytest.mark.parametrize(
    "value",
    ['"2048,5 MiB"', '"1.024 MiB"', '"2000 000"', '"1 GiB each"', '"1 gig"', '"-1 MB"', '"2 PB"', "1 GiB"],
)
def test_a_size_that_is_not_clear_is_refused(tmp_path, value):
    (path := tmp_path / "a.toml").write_text(f"[limits]\nupload_bytes = {value}")
    with pytest.raises(OptionError, match="upload_bytes"):
        read_config(path)


def test_a_file_that_is_not_utf8_is_told_so(tmp_path):
    (path := tmp_path / "a.toml").write_text(VERSION_1, "utf-16")
    with pytest.raises(OptionError, match="save it as UTF-8"):
        read_config(path)
