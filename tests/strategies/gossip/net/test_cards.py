"""Cards, keys and rosters as people mail and save them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.roster.cards import new_key, read_card, write_site
from litflock.strategies.gossip.net.roster.folder import MOST_SITES, Roster


@pytest.fixture(autouse=True)
def sites():
    Path("roster").mkdir()
    for name, address in {"oslo": "oslo.example.org:7443", "Bodø": None}.items():
        shutil.copy(write_site(name, address)[1], "roster")


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "quoted in a mail": lambda text: ("Here is ours.\n\n" + "".join(f"> {x}\n" for x in text.splitlines())).encode(),
    "with spaces and blank lines": lambda text: "".join(f"  {x}\t \n\n" for x in text.splitlines()).encode(),
    "with long dashes": lambda text: text.replace("-----", "—–").encode(),
    "with capitals and quotes": lambda text: text.replace("address: ", 'Address = "').replace("7443", '7443"').encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_card_reads_the_same_however_it_was_saved(form):
    for name in "oslo", "Bodø":
        Path("saved.card").write_bytes(SAVED_AS[form](Path(f"{name}.card").read_text("utf-8")))
        assert read_card(Path("saved.card")) == read_card(Path(f"{name}.card"))
    assert read_card(Path("oslo.card")).address == "oslo.example.org:7443"


def test_stray_files_and_copies_in_a_roster_do_not_count():
    for stray in ".DS_Store", "._oslo.card", "Thumbs.db", "notes.txt", "~$oslo.card":
        Path("roster", stray).write_bytes(b"\0\1")
    Path("roster/__MACOSX").mkdir()
    shutil.copy("oslo.card", "roster/oslo (1).card"), shutil.copy("oslo.key", "roster")
    write_site("voss")[1].rename("roster/voss.card.old"), write_site("alta")[1].rename("roster/ALTA.CARD.txt")
    assert list(Roster("roster", "oslo.key").cards) == ["Bodø", "alta", "oslo"]


def edited(file, old, new):
    return lambda: Path(file).write_text(Path(file).read_text("utf-8").replace(old, new), "utf-8")


def expired_key():
    for file in "oslo.key", "oslo.card":
        Path(file).unlink()
    shutil.copy(write_site("oslo", "oslo.example.org:1", days=-1)[1], "roster")


def too_many():
    for index in range(MOST_SITES):
        Path(f"roster/{index}.card").write_text(new_key(str(index)).card.text())


MISTAKES = {
    "Other users can read or change the key": lambda: Path("oslo.key").chmod(0o644),
    "Cannot read the key": Path("oslo.key").unlink,
    "is no key": lambda: shutil.copyfile("oslo.card", "oslo.key"),
    "is damaged": edited("oslo.key", "BEGIN PRIVATE KEY-----\n", "BEGIN PRIVATE KEY-----\nAAAA"),
    "expired on": expired_key,
    "lacks this site's own card": Path("roster/oslo.card").unlink,
    "no valid card but this site's": Path("roster/Bodø.card").unlink,
    "belongs to another key": lambda: shutil.copy(write_site("oslo", "a:1", "new")[1], "roster"),
    "are different cards of Bodø": lambda: write_site("Bodø", None, "new")[1].rename("roster/second.card"),
    "is a key, and no card": lambda: shutil.copy("Bodø.key", "roster/Bodø.card"),
    "has no whole certificate": edited("roster/Bodø.card", "-----END", ""),
    "its certificate is that of 'Bodø'": edited("roster/Bodø.card", "name: Bodø", "name: alta"),
    "must be HOST:PORT": edited("roster/oslo.card", "oslo.example.org", "unix:/tmp/socket"),
    "Upgrade litflock": edited("roster/oslo.card", "format_version: 1", "format_version: 2"),
    "No card in .* has an address": edited("roster/oslo.card", "address:", "# was at"),
    "Cannot read the roster": lambda: shutil.rmtree("roster"),
    "may have up to 64": too_many,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_before_anything_starts(message):
    MISTAKES[message]()
    with pytest.raises(UsageError, match=message):
        GossipStrategy(roster="roster", key="oslo.key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "needs its key"),
        ({"roster": None}, "Pass roster"),
        ({"nodes": 2}, "nodes does not go with a roster"),
        ({"graph": "ring"}, "graph does not go with a roster"),
        ({"min_nodes": 3}, "only 2 valid cards"),
        ({"listen": "7443"}, "listen must be HOST:PORT"),
        ({"listen": "0.0.0.0:7443", "key": "Bodø.key"}, "has no address"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        GossipStrategy(**{"roster": "roster", "key": "oslo.key", **options})


def test_a_roster_follows_its_folder_and_outlasts_a_file_in_mid_copy(caplog):
    roster, whole = Roster("roster", "oslo.key"), Path("Bodø.card").read_text("utf-8")
    Path("roster/Bodø.card").write_text(whole[:200], "utf-8")
    assert not roster.refresh() and "Bodø" in roster.cards and "no whole certificate" in caplog.text
    Path("roster/Bodø.card").unlink()
    Path("roster/alta.card").write_text(replace(new_key("alta").card, address="[::1]:9").text())
    Path("roster/voss.card").write_text(new_key("voss", days=-1).card.text())
    assert roster.refresh() and list(roster.cards) == ["alta", "oslo"] and "the card of voss expired" in caplog.text
    Path("roster").rename("unmounted")
    assert not roster.refresh() and list(roster.cards) == ["alta", "oslo"]
