"""Writes out the numbers that Word shows before clauses, headings and the items of lists.

A document holds only the rules for them. mammoth ignores those, so every list would count from 1.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

_LEVELS = 9
_NONE = Element("none")
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


def written_out(parts: Mapping[str, bytes]) -> dict[str, bytes]:
    """A document's parts, in which each numbered paragraph begins with its number as text."""
    result = dict(parts)
    if "word/numbering.xml" in parts:
        rules = _Rules(parts["word/numbering.xml"], parts.get("word/styles.xml", b"<styles/>"))
        for name, xml in parts.items():
            if re.fullmatch(r"word/(document\d*|footnotes|endnotes|comments)\.xml", name):
                result[name] = _numbered(ElementTree.fromstring(xml), _Counter(rules)) or xml
    return result


def _numbered(root: Element, counter: "_Counter") -> bytes | None:
    """The part with its numbers, or None if it has none."""
    for choice in root.findall(".//{*}AlternateContent/{*}Choice"):
        choice.clear()  # It repeats its `Fallback`, which is what mammoth reads.
    # If a paragraph's end was deleted, mammoth joins the next one to it. The number goes first.
    starts: dict[Element, Element] = {}
    for before, after in (pair for parent in root.iter() for pair in pairwise(parent)):
        if before.tag.endswith("}p") and _is_marked(before, "del"):
            starts[after] = starts.get(before, before)
    has_numbers = False
    for paragraph in root.findall(".//{*}p"):
        is_gone = _is_marked(paragraph, "del") or _is_marked(paragraph, "moveFrom")
        if not is_gone and (label := counter.next(paragraph)):
            namespace, has_numbers = paragraph.tag.removesuffix("p"), True
            starts.get(paragraph, paragraph).insert(0, run := Element(f"{namespace}r"))
            ElementTree.SubElement(run, f"{namespace}t").text = f"{label} "
    return ElementTree.tostring(root) if has_numbers else None


def _is_marked(paragraph: Element, change: str) -> bool:
    """Whether the paragraph's end has this tracked change."""
    return paragraph.find(f"{{*}}pPr/{{*}}rPr/{{*}}{change}") is not None


class _Rules:
    """A document's lists, by their ids. Those with the same definition count on from each other."""

    def __init__(self, numbering: bytes, styles: bytes) -> None:
        #: Every paragraph consults the same few rules, and each look-up scans a rule's children.
        self.value = cache(_value)
        root = ElementTree.fromstring(numbering)
        self._styles = _by("styleId", ElementTree.fromstring(styles), "style")
        definitions = _by("abstractNumId", root, "abstractNum")
        lists = _by("numId", root, "num")
        self.definition = {id: _value(each, "abstractNumId") for id, each in lists.items()}
        shared = {_value(each, "styleLink"): id for id, each in definitions.items()}
        links = {id: _value(each, "numStyleLink") for id, each in definitions.items()}
        levels = {id: _by("ilvl", each, "lvl") for id, each in definitions.items()}
        self.levels: dict[str, list[Element]] = {}
        self.restarts: dict[str, dict[int, int]] = {}
        for id, each in lists.items():
            if link := links.get(self.definition[id]):
                self.definition[id] = shared.get(link, "")
            found = levels.get(self.definition[id], {})
            own, overrides = (
                _by("ilvl", each, "lvlOverride/{*}lvl"),
                _by("ilvl", each, "lvlOverride"),
            )
            self.levels[id] = [own.get(str(n), found.get(str(n), _NONE)) for n in range(_LEVELS)]
            starts = {n: _value(override, "startOverride") for n, override in overrides.items()}
            self.restarts[id] = {int(n): int(start) for n, start in starts.items() if n and start}

    def place(self, paragraph: Element) -> tuple[str, int]:
        """A paragraph's list and its level in that. Either may come from its style."""
        chain, style = [paragraph], _value(paragraph, "pPr/{*}pStyle")
        names = []
        while style in self._styles and len(chain) < 16:
            names.append(style)
            chain.append(self._styles[style])
            style = self.value(chain[-1], "basedOn")
        id, level = (
            next(filter(None, (self.value(each, path) for each in chain)), "")
            for path in ("pPr/{*}numPr/{*}numId", "pPr/{*}numPr/{*}ilvl")
        )
        levels = enumerate(self.levels.get(id, ()))
        styled = (n for n, each in levels if self.value(each, "pStyle") in names)
        return id, int(level) if level else next(styled, 0)


class _Counter:
    def __init__(self, rules: _Rules) -> None:
        self._rules = rules
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def next(self, paragraph: Element) -> str:
        """Count a paragraph, and return its number as Word shows it, such as "2.1" or "(b)"."""
        rules, value = self._rules, self._rules.value
        id, level = place = rules.place(paragraph)
        if id not in rules.levels or not 0 <= level < _LEVELS:
            return ""
        levels, counts = rules.levels[id], self._counts[rules.definition[id]]

        def start(n: int) -> int:
            return rules.restarts[id].get(n, int(value(levels[n], "start") or 0))

        if level in rules.restarts[id] and place not in self._begun:
            counts.pop(level, None)
        self._begun.add(place)
        for n in range(level):
            counts.setdefault(n, start(n))
        counts[level] = counts[level] + 1 if level in counts else start(level)
        for n in range(level + 1, _LEVELS):
            if level < int(value(levels[n], "lvlRestart") or n):
                counts.pop(n, None)
        if value(levels[level], "numFmt") == "bullet":
            return ""
        is_legal = value(levels[level], "isLgl", "on") in ("on", "true", "1")

        def shown(found: re.Match[str]) -> str:
            n = int(found[1]) - 1
            return _in_form(counts.get(n, 0), "" if is_legal else value(levels[n], "numFmt"))

        return re.sub(r"%([1-9])", shown, value(levels[level], "lvlText")[:100]).strip()


def _in_form(number: int, form: str) -> str:
    """The number in letters or Roman numerals. Every other form is given in digits."""
    if form.endswith("Letter") and 0 < number <= 260:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, numeral in _ROMAN.items():
            count, number = divmod(number, value)
            text += numeral * count
    else:
        return "" if form == "none" else f"{number % 10**9:0{2 if form == 'decimalZero' else 1}}"
    return text.upper() if form.startswith("upper") else text


def _by(attribute: str, parent: Element, path: str) -> dict[str, Element]:
    return {_attribute(each, attribute): each for each in parent.findall(f"{{*}}{path}")}


def _value(parent: Element, path: str, bare: str = "") -> str:
    """The value of a child: "" if there is no such child, and `bare` if the child has no value."""
    found = parent.find(f"{{*}}{path}")
    return "" if found is None else _attribute(found, "val") or bare


def _attribute(element: Element, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")
