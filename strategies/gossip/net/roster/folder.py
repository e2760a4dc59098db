"""The folder of cards. It is read again whenever it changes, so that a run needs no restart."""

import logging
import os
from pathlib import Path

from litflock.common.errors import UsageError
from litflock.strategies.gossip.net.roster.cards import Card, read_card, read_key

#: Every site keeps a link, with its threads, to every one that listens.
MOST_SITES = 64

_log = logging.getLogger("litflock")


class Roster:
    """This site's key, and the valid cards by name, in the names' order."""

    def __init__(self, folder: str | os.PathLike[str], key: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.key = read_key(key)
        self.name = self.key.card.name
        if reason := self.key.card.why_not_valid():
            raise UsageError(f"The key {key} is of no use, since {reason}.")
        #: Why each of the other cards is of no use.
        self.invalid: dict[str, str] = {}
        self.cards: dict[str, Card] = {}
        self._state, self._said = self._look(), set[str]()
        self._found = self._read()
        self._sort_out()

    @property
    def own(self) -> Card:
        return self.cards.get(self.name, self.key.card)

    def card_with(self, pem: bytes) -> Card | None:
        return next((card for card in self.cards.values() if card.pem.split() == pem.split()), None)

    def refresh(self) -> bool:
        """Returns whether the cards have changed. A file that cannot be read, as in mid-copy, keeps its last card."""
        before = self.cards
        try:
            if (state := self._look()) != self._state:
                self._state = state
                self._found = self._read(self._found)
        except UsageError as error:
            self._warn(f"{error} Until then the roster stays as it was.")
        self._sort_out()
        return self.cards != before

    def _sort_out(self) -> None:
        cards = sorted(self._found.values(), key=lambda card: card.name)
        self.invalid = {card.name: reason for card in cards if (reason := card.why_not_valid())}
        self.cards = {card.name: card for card in cards if card.name not in self.invalid}
        for reason in self.invalid.values():
            self._warn(f"A card in {self.folder} is ignored, since {reason}.")

    def _look(self) -> dict[Path, tuple[int, int]]:
        try:
            files = [each for each in sorted(self.folder.iterdir()) if each.is_file() and each.name[0] not in ".~"]
            return {each: (info.st_mtime_ns, info.st_size) for each in files for info in [each.stat()]}
        except OSError as error:
            raise UsageError(
                f"Cannot read the roster {self.folder}: {error.strerror}. It must be a folder of every site's card."
            ) from None

    def _read(self, earlier: dict[Path, Card] | None = None) -> dict[Path, Card]:
        found: dict[Path, Card] = {}
        # A card that is renamed, as to oslo.card.old, no longer counts. Mail programs and editors add .txt.
        for file in (each for each in self._state if each.name.lower().removesuffix(".txt").endswith(".card")):
            try:
                found[file] = read_card(file)
            except UsageError as error:
                if earlier is None:
                    raise
                self._warn(str(error))
                found |= {file: earlier[file]} if file in earlier else {}
        first: dict[str, Path] = {}
        for file, card in found.items():
            if found[first.setdefault(card.name, file)] != card:
                raise UsageError(f"{first[card.name]} and {file} are different cards of {card.name}. Keep only one.")
        if len(first) > MOST_SITES:
            raise UsageError(f"The roster {self.folder} has {len(first)} cards, and may have up to {MOST_SITES}.")
        if earlier is None:
            self._check_start({name: found[file] for name, file in first.items()})
        return found

    def _check_start(self, cards: dict[str, Card]) -> None:
        if self.name not in cards:
            raise UsageError(f"The roster {self.folder} lacks this site's own card. Copy {self.name}.card into it.")
        if cards[self.name].certificate != self.key.card.certificate:
            raise UsageError(
                f"The card of {self.name} in {self.folder} belongs to another key. Put the card that came with this "
                "key into every site's roster."
            )
        if len(cards) > 1 and not any(card.address for card in cards.values()):
            raise UsageError(
                f"No card in {self.folder} has an address, so no site can reach another. Add a line such as "
                "`address: oslo.example.org:7443` to the card of a site that can listen, in every roster."
            )

    def _warn(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            _log.warning(sentence)
