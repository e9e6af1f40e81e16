"""An input guardrail that keeps card numbers from the store and the model."""

import re

DIGITS = re.compile(r"(?<![\d+])\d+(?:[\s-]+\d+)*")  # A number after a plus sign is a phone's.
GROUP = re.compile(r"\d+")
# The first digits and the lengths of Visa, Mastercard, Amex, Diners, JCB, Discover and UnionPay.
ISSUERS = re.compile(
    r"4\d{15}(\d{3})?|(5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3[068]\d{12}|(35|6\d)\d{14,17}"
)
MOST_GROUPS = 19


def is_card(number: str) -> bool:
    """Whether an issuer could have made it, and its check digit is right (Luhn's test)."""
    if not ISSUERS.fullmatch(number):
        return False
    weighted = [int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(number))]
    return sum(each // 10 + each % 10 for each in weighted) % 10 == 0


def mask_cards(query: str) -> str:
    return DIGITS.sub(lambda match: masked(match[0]), query)


def masked(digits: str) -> str:
    """A card may stand between other numbers, such as an order's and a security code."""
    groups, parts, shown = list(GROUP.finditer(digits)), [], 0
    for index, first in enumerate(groups):
        number = ""
        for last in groups[index : index + MOST_GROUPS] if first.start() >= shown else ():
            if is_card(number := number + last[0]):
                parts += [digits[shown : first.start()], "[card]"]
                shown = last.end()
                break
    return "".join([*parts, digits[shown:]])
