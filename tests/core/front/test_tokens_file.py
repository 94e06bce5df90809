"""Reading the tokens, and reading them again, with no server."""

import os

import pytest

from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.identity import STRANGER, Role
from outboard_workers.core.settings import Settings
from tests.manual.pages import blocks
from tests.support import fails
from tests.teams import mount_secret, write_tokens

ENTRY = '[[tokens]]\nname = "search"\ntoken = "hunter2"\nrole = "user"\n'


def admitted(access, *secrets):
    return [access.look_up(f"Bearer {each}").name for each in secrets]


def settle(access):
    for _ in range(2):
        for files in access.files:
            files.poll()


def test_an_entry_gives_a_role_a_prefix_and_limits(tmp_path):
    limits = 'prefix = "search-"\nmax_leases = 2\nmax_jobs = 0\nmax_requests = 9\n'
    other = '[[tokens]]\nname = "ops"\ntoken = "two words"\nrole = "admin"\n'
    (path := tmp_path / "tokens").write_text(ENTRY + limits + other)
    access = Access(Settings(tokens=path, inference_token="visitor"))
    search, ops = access.look_up("bearer hunter2"), access.look_up("Bearer two words")
    assert (search.role, search.prefix) == (Role.USER, "search-")
    assert (search.max_leases, search.max_jobs, search.max_requests) == (2, 0, 9)
    assert (ops.role, ops.prefix, ops.max_leases) == (Role.ADMIN, "", None)
    assert admitted(access, "visitor", "search", "") == ["inference-token", "", ""]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("tokens = []", "lists no token"),
        ("hunter2", "line 1|end of document"),
        (ENTRY.replace("[[tokens]]", "[tokens]"), r"start with the line \[\[tokens\]\]"),
        (ENTRY.replace("[[tokens]]", "[[token]]"), "start with the line"),
        (ENTRY + 'prefx = "a-"', "number 1: there is no key 'prefx'"),
        (ENTRY.replace('role = "user"', ""), "it has no role"),
        (ENTRY.replace('"user"', '"hunter2"'), "'admin', 'user', 'inference'"),
        (ENTRY.replace('"hunter2"', '" "'), "its token is empty"),
        (ENTRY.replace('"hunter2"', "1234"), "in quotes"),
        (ENTRY.replace("hunter2", "hunter2é"), "ASCII"),
        (ENTRY.replace("search", "s" * 65), "at most 64"),
        (ENTRY + 'prefix = "search-*"', "no '[*]'"),
        (ENTRY + 'prefix = ["a-", "b-"]', "its prefix must be text"),
        (ENTRY + "max_requests = 0", "from 1 up"),
        (ENTRY + "max_jobs = true", "whole number"),
        (ENTRY + ENTRY.replace("hunter2", "other"), "two tokens have the name 'search'"),
        (ENTRY + ENTRY.replace("search", "ads"), "'search' and 'ads' have the same token"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_without_the_secret(tmp_path, text, cause):
    (path := tmp_path / "tokens").write_text(text, encoding="utf-8")
    with fails("INVALID_ARGUMENT", cause) as caught:
        Access(Settings(tokens=path))
    assert "hunter2" not in caught.value.message


def test_a_flag_cannot_promote_a_teams_token(tmp_path):
    path = write_tokens(tmp_path / "tokens", search={}, ops={"role": "admin", "prefix": ""})
    with fails("INVALID_ARGUMENT", "gives it other rights"):
        Access(Settings(tokens=path, token="key-of-search"))
    assert admitted(Access(Settings(tokens=path, token="key-of-ops")), "key-of-ops") == ["ops"]


def test_a_broken_or_missing_file_keeps_the_last_good_one(tmp_path):
    path = write_tokens(tmp_path / "tokens", search={})
    access = Access(Settings(tokens=path, no_token=True))
    (files,) = access.files
    for damage, cause in ((lambda: path.write_text("[[tok"), "cannot use"), (path.unlink, "read")):
        damage()
        settle(access)
        assert cause in files.problem
        assert admitted(access, "key-of-search") == ["search"]
    path.write_text("tokens = []")
    settle(access)
    assert (files.problem, access.look_up("Bearer key-of-search")) == ("", STRANGER)
    assert access.look_up("") is STRANGER


def test_half_of_a_file_revokes_nothing(tmp_path):
    path = write_tokens(tmp_path / "tokens", search={}, ads={})
    access = Access(Settings(tokens=path))
    for entries in ({"search": {}}, {"search": {}, "ads": {}}):
        write_tokens(path, **entries)
        access.files[0].poll()
        assert admitted(access, "key-of-ads") == ["ads"]


def test_a_secret_is_followed_through_its_links_and_each_file_by_itself(tmp_path):
    mount_secret(tmp_path, tokens=ENTRY.encode(), full=b"one", inference=b"two")
    files = {"token_file": tmp_path / "full", "inference_token_file": tmp_path / "inference"}
    access = Access(Settings(tokens=tmp_path / "tokens", **files))
    mount_secret(tmp_path, tokens=b"broken", full=b"three", inference=b"four")
    settle(access)
    names = admitted(access, "one", "two", "three", "four", "hunter2")
    assert names == ["", "", "full-token", "inference-token", "search"]


def test_a_pipe_is_read_once(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    (link := tmp_path / "token").symlink_to(f"/dev/fd/{reading}")
    settle(access := Access(Settings(token_file=link)))
    os.close(reading)
    assert (admitted(access, "piped"), access.files[0].problem) == (["full-token"], "")


def test_the_manuals_example_is_read(tmp_path):
    (block,) = blocks("teams.md", "toml")
    (path := tmp_path / block.file).write_text(block.text.replace("...", "{}").format(*"abc"))
    assert admitted(Access(Settings(tokens=path)), *"abc") == ["ops", "search", "search-frontend"]
