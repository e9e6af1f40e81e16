"""For testing agents without a model, and stores of your own."""

import sys
from typing import TYPE_CHECKING

from agents_sync.lazy import lazy_names
from agents_sync.testing.blocking import block_real_models
from agents_sync.testing.context import fake_context
from agents_sync.testing.scripted import ScriptedModel, call

if TYPE_CHECKING:
    from agents_sync.testing.store_contract import StoreContract as StoreContract
else:
    __getattr__ = lazy_names(__name__, StoreContract="store_contract")

# Unless it is told, pytest shows an assertion's values only in test files.
if _pytest := sys.modules.get("pytest"):
    _pytest.register_assert_rewrite(f"{__name__}.store_contract")

# StoreContract is left out, so that `import *` does not need pytest.
__all__ = ["ScriptedModel", "block_real_models", "call", "fake_context"]
