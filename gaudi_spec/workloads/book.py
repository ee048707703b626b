"""A long prompt of real text, for upstream's --book_source."""

from http.client import HTTPException
from urllib.request import urlopen

from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.host.files import atomic_file, cache_dir

BOOK_URL = "https://www.gutenberg.org/cache/epub/2701/pg2701.txt"  # Moby-Dick, about 215,000 words

_MAX_BYTES = 16 * 2**20


def read_book(words: int) -> str:
    """The book's first words. It is downloaded once."""
    path = cache_dir() / "books" / "pg2701.txt"
    if not path.is_file():
        try:
            with urlopen(BOOK_URL, timeout=30) as response:
                text = response.read(_MAX_BYTES)
        except (OSError, HTTPException) as error:
            raise GaudiSpecError(
                f"Cannot download {BOOK_URL}: {first_line(error)} Save that or any long text as {path}."
            ) from None
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(text)
    return " ".join(path.read_text(encoding="utf-8-sig", errors="replace").split()[:words])
