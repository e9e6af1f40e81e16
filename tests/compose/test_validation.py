"""An operator passes its members' outputs on without validating them again."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from agents_sync import Branch, Forum, Loop, OutputError, Parallel, Pipeline
from tests.compose.parts import code

Fraction = Annotated[float, AfterValidator(lambda percent: percent / 100)]

echo = code("echo")
half = code("half", lambda text: 50, gives=Fraction)


@pytest.mark.parametrize(
    ("whole", "output"),
    [
        (echo | half, 0.5),
        (echo.wrap(half), 0.5),
        (Branch(echo, {str: half}), 0.5),
        (Parallel(half, half), (0.5, 0.5)),
        (Forum([echo], half), 0.5),
        (Loop(half, lambda output: None), 0.5),
        (Parallel(echo | Loop(echo.wrap(half), lambda output: None)), (0.5,)),
    ],
    ids=["pipeline", "wrap", "branch", "parallel", "forum", "loop", "nested"],
)
def test_a_validator_transforms_an_output_once(whole, output):
    assert whole.invoke("go") == output


def test_the_output_of_a_subclass_with_its_own_run_is_still_checked():
    class Careless(Pipeline):
        def run(self, ctx, input):
            return len(super().run(ctx, input))

    with pytest.raises(OutputError, match="must give str"):
        Careless(echo).invoke("go")
