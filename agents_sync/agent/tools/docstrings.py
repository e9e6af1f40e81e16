"""What a docstring says of a function and its parameters, in Google, NumPy or Sphinx style."""

import inspect
import re

_REST = r"(.*(?:\n+[ \t]+.*)*)"  # the rest of a line, and the indented lines after it
_HEADING = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Other Parameters)"

_GOOGLE = re.compile(rf"^{_HEADING}:[ \t]*$((?:\n+[ \t]+.*)+)\n*", re.M | re.I)
_GOOGLE_ENTRY = re.compile(rf"^(\w+) ?(?:\(.*?\))? ?:{_REST}", re.M)
_NUMPY = re.compile(rf"^{_HEADING}\n-{{3,}}\n((?:(?!.+\n-{{3,}}$).*(?:\n|\Z))*)", re.M | re.I)
_NUMPY_ENTRY = re.compile(r"^(\w+(?:, \w+)*)(?: ?:.*)?$((?:\n+[ \t]+.*)*)", re.M)
_SPHINX = re.compile(rf"^:(?:param|arg|keyword) (?:[^:\n]+ )?(\w+):{_REST}\n?", re.M)
_SPHINX_TYPE = re.compile(rf"^:r?type\b{_REST}\n?", re.M)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The function's description, and each parameter's."""
    if re.match(_HEADING + ":", text):  # on the first line, its entries have lost their indent
        text = text.replace("\n", "\n ") if re.match(r".*\n\S", text) else text
    entries = _SPHINX.findall(text)
    for section in _GOOGLE.findall(text):
        entries += _GOOGLE_ENTRY.findall(inspect.cleandoc(section))
    for section in _NUMPY.findall(text):
        for names, words in _NUMPY_ENTRY.findall(section):
            entries += [(name, words) for name in names.split(", ")]
    for pattern in (_SPHINX, _SPHINX_TYPE, _GOOGLE, _NUMPY):
        text = pattern.sub("", text)
    return text.strip(), {name: " ".join(words.split()) for name, words in entries if words.strip()}
