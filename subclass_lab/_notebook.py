"""A few folded paragraphs of HTML, for a notebook cell."""

from collections.abc import Iterable
from html import escape


def folded(headline: str, is_good: bool, sections: Iterable[tuple[str, str, bool]]) -> str:
    """Each section is a title, its text, and whether it starts open."""
    colour = "#1a7f37" if is_good else "#d1242f"
    parts = [f'<p style="color: {colour}"><b>{escape(headline)}</b></p>']
    for title, text, is_open in sections:
        parts.append(
            f"<details{' open' * is_open}><summary><code>{escape(title)}</code></summary>"
            f'<pre style="white-space: pre-wrap; margin-left: 2em">{escape(text)}</pre></details>'
        )
    # The classes keep MathJax from reading dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
