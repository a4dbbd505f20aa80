"""An account as HTML. All of the user's text passes through `_text`."""

import html
import os
from collections.abc import Sequence

from spotweld._tools.explain.account import (
    LAYER_HEADINGS,
    Account,
    Part,
    Step,
    duration,
    printable,
    source_of,
    why_apart,
)
from spotweld._tools.explain.drawings import graph, roofline

# All within the class, since a notebook shows the fragment among its own elements.
_STYLE = """
.spotweld { font: 14px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 0 auto; }
.spotweld svg { display: block; width: 100%; max-width: 920px; font-size: 12px; fill: currentColor; }
.spotweld figure { margin: 1em 0; }
.spotweld figcaption, .spotweld .place { opacity: 0.7; }
.spotweld .graph { max-height: 80vh; overflow: auto; }
.spotweld .graph svg { min-width: 720px; }
.spotweld .graph text, .spotweld code, .spotweld pre { font-family: ui-monospace, monospace; font-size: 12px; }
.spotweld .edge, .spotweld .grid, .spotweld .roof { fill: none; stroke: currentColor; }
.spotweld .edge { opacity: 0.45; }
.spotweld .grid { opacity: 0.12; }
.spotweld .roof { stroke-width: 2; opacity: 0.7; }
.spotweld .kernel { fill: #2f7fd1; }
.spotweld .host { fill: #d9730d; }
.spotweld .roofline .kernel { fill-opacity: 0.55; stroke: #2f7fd1; }
.spotweld a { color: #2f7fd1; }
.spotweld svg a { color: inherit; }
.spotweld section { border-top: 1px solid #8884; padding: 0.5em; overflow-wrap: anywhere; }
.spotweld section:target { background: #2f7fd122; }
.spotweld section h3 { font-size: 1em; margin: 0; }
.spotweld section p { margin: 0; }
.spotweld th, .spotweld td { padding-right: 1.5em; text-align: left; }
.spotweld pre { overflow: auto; }
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _section(step: Step, number: int, anchor: str) -> str:
    time = "" if step.seconds is None else f", {duration(step.seconds)}"
    details = [_text(step.schedule)] + [_text(step.facts())] * (step.seconds is not None)
    for place, code in (source_of(*line) for line in step.lines):
        details.append(f'<span class="place">{_text(place)}</span> <code>{_text(code)}</code>')
    for other in step.neighbours:
        link = f'<a href="#{anchor}-{other.step}">{other.step + 1}</a>'
        details.append(f"Not fused with {link}, {_text(why_apart(other))}")
    body = step.body and f"<details><summary>Loop body</summary><pre>{html.escape(step.body)}</pre></details>"
    heading = f"<h3>{number + 1}. {_text(step.name)}{time}</h3>"
    return f'<section id="{anchor}-{number}">{heading}{"".join(f"<p>{x}</p>" for x in details)}{body}</section>'


def _layers(part: Part) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(LAYER_HEADINGS, 'th')}{''.join(row(layer.cells(), 'td') for layer in part.layers)}</table>"


def _part(part: Part, position: int, anchor: str) -> str:
    caption = "The steps in their order, each joined to those that feed it. Orange ones are no kernels."
    return (
        f"<h2>Graph {position + 1}</h2><p>{_text(part.summary())}</p>{_layers(part) if part.layers else ''}"
        f'<figure><div class="graph">{graph(part, anchor)}</div><figcaption>{caption}</figcaption></figure>'
        + "\n".join(_section(step, number, anchor) for number, step in enumerate(part.steps))
    )


def fragment(account: Account) -> str:
    unique = os.urandom(4).hex()  # A notebook may show several.
    anchors = [f"spotweld-{unique}-{position}" for position in range(len(account.parts))]
    pieces = [f"<style>{_STYLE}</style><h1>{_text(account.name)}</h1><p>{_text(account.summary())}</p>"]
    for heading, items in account.eager_sections():
        pieces.append(f"<h2>{heading}</h2><ul>{''.join(f'<li>{_text(x)}</li>' for x in items)}</ul>")
    if not account.eager_sections():
        pieces.append("<p>Nothing fell back to eager.</p>")
    points = [
        (f"{anchor}-{number}", step)
        for anchor, part in zip(anchors, account.parts, strict=True)
        for number, step in enumerate(part.steps)
        if step.flops and step.seconds and step.bytes_read + step.bytes_written
    ]
    if points:
        caption = (
            "Each circle is a kernel that computes on floats, with an area that follows its time. "
            "The roofs are a large addition and a large float32 matrix product, measured here. "
            "Data in cache can take a kernel past the first, and Winograd's method past the second."
        )
        plot = roofline(points, account.roofs())
        pieces.append(f"<h2>Roofline</h2><figure>{plot}<figcaption>{caption}</figcaption></figure>")
    pieces += [_part(part, position, anchors[position]) for position, part in enumerate(account.parts)]
    return '<div class="spotweld">' + "\n".join(pieces) + "</div>"


def document(account: Account) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(account.name)}, explained by Spotweld</title>
{fragment(account)}
</html>
"""
