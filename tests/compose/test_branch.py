from dataclasses import dataclass
from typing import Any, Literal

import pytest

from agents_sync import Branch, ConfigurationError, OutputError, Parallel, StoreError
from tests.compose.parts import Named, Person, Right, Size, code, suspend


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@dataclass
class Puppy(Dog):
    pass


def source(value, gives):
    return code("source", lambda text: value, gives=gives)


def way(label, ask=False):
    def answer(value, ctx):
        if ask:
            ctx.ask("Go on?")
        return f"{label} {value!r}"

    return code("way", answer, takes=Any)


# The source's type, its value, the keys, and the position of the one that must win.
ROUTES = [
    (Cat | Dog, Dog("x"), [Cat, Dog], 1),
    (Dog | Puppy, Puppy("x"), [Dog, Puppy], 1),
    (Dog | Puppy, Puppy("x"), [Puppy, Dog], 0),
    (Dog | Puppy, Dog("x"), [Puppy, Dog], 1),
    (Cat | Dog | None, None, [Cat | Dog, None], 1),
    (Cat | Dog | None, Dog("x"), [None, Cat | Dog], 1),
    (Cat | Dog, Dog("x"), [Any, Dog], 1),
    (Size, Size.L, [Size.S, Size.L], 1),
    (Size | str, "l", [Size, str], 1),
    (Size | str, Size.L, [str, Size], 1),
    (Literal["a", "b", "c"], "c", ["a", Literal["b", "c"]], 1),
    (str, "stop", [str, "stop"], 1),
    (str, "", [str, ""], 1),
    (bool, False, [True, False], 1),
    (int | bool, True, [1, int], 1),
    (int | float, 2, [float, int], 1),
    (list[int] | list[str], ["1"], [list[int], list[str]], 1),
    (Named | Person, {"name": "x", "age": 3}, [Named, Person], 1),
    (Person | None, {"name": "x", "age": 3}, [None, Named], 1),
    (Right, Right.READ | Right.WRITE, [Right.READ, Right], 1),
]


@pytest.mark.parametrize(("gives", "value", "keys", "winner"), ROUTES)
def test_the_narrowest_key_wins_at_once_and_in_a_replay(gives, value, keys, winner, runtime):
    def branch(ask):
        return Branch(source(value, gives), {key: way(n, ask) for n, key in enumerate(keys)})

    assert branch(ask=False).invoke("q") == f"{winner} {value!r}"
    stored = branch(ask=True).with_runtime(runtime)
    assert stored.resume("t", suspend(stored, "q")) == f"{winner} {value!r}"


def test_lookalikes_inside_a_parallels_tuple_keep_their_route_in_a_replay(runtime):
    both = Parallel(source(Dog("x"), Cat | Dog), code("echo"))
    routes = {tuple[Cat, str]: way("cat", ask=True), tuple[Dog, str]: way("dog", ask=True)}
    branch = Branch(both, routes, runtime=runtime)
    assert branch.resume("t", suspend(branch, "q")) == "dog (Dog(name='x'), 'q')"


def test_the_route_is_recorded_and_not_chosen_again(runtime):
    class Moody(type):
        matches = True

        def __instancecheck__(cls, value):
            return Moody.matches

    @dataclass
    class Favourite(Dog, metaclass=Moody):
        pass

    routes = {Favourite: way("favourite", ask=True), Dog: way("dog", ask=True)}
    branch = Branch(source(Dog("x"), Dog), routes, runtime=runtime)
    answers = suspend(branch, "q")
    Moody.matches = False
    assert branch.resume("t", answers) == "favourite Dog(name='x')"


def test_an_undeclared_subclass_is_routed_but_a_thread_refuses_to_flatten_it(runtime):
    branch = Branch(source(Puppy("x"), Dog), {Dog: way("dog"), Puppy: way("puppy")})
    assert branch.invoke("q") == "puppy Puppy(name='x')"
    with pytest.raises(StoreError, match="A Puppy cannot be stored as Dog"):
        branch.with_runtime(runtime).invoke("q", thread_id="t")


@pytest.mark.parametrize(
    ("gives", "keys", "missing"),
    [
        (Cat | Dog, [Cat], "Dog"),
        (Cat | None, [Cat], "None"),
        (Dog, [Puppy], "Dog"),
        (Size, [Size.S], "Size.L"),
        (Literal["a", "b"], ["a"], "'b'"),
        (bool, [True], "False"),
        (str, ["a"], "str"),
        (Right, [Right.READ, Right.WRITE], "Right"),
        (tuple[bool, Size], [tuple[Literal[True], Size]], "False"),
        (Any, [Cat], "Any"),
    ],
)
def test_every_case_needs_a_route_or_otherwise(gives, keys, missing):
    routes = dict.fromkeys(keys, way("key"))
    with pytest.raises(ConfigurationError, match=f"'source' may give .*{missing}.* no route"):
        Branch(source(None, gives), routes)
    assert len(Branch(source(None, gives), routes, otherwise=way("else")).members) == len(keys) + 2


@pytest.mark.parametrize(("gives", "key"), [(Cat, Dog), (Literal["a"], "A"), (Size, "s")])
def test_a_route_that_could_never_be_taken_is_refused(gives, key):
    with pytest.raises(ConfigurationError, match="could never be taken"):
        Branch(source(None, gives), {key: way("key")}, otherwise=way("else"))


def test_otherwise_need_only_take_what_is_left():
    dogs = code("dogs", lambda dog: dog.name, takes=Dog)
    assert Branch(source(Dog("x"), Cat | Dog), {Cat: way("cat")}, dogs).invoke("q") == "x"


def test_a_value_that_fits_no_route_is_a_clear_error():
    branch = Branch(source([1, "a"], list[Any]), {list[int]: way("numbers")})
    with pytest.raises(OutputError, match="'source' gave a list that fits none of its routes"):
        branch.invoke("q")


def test_pass_input_gives_the_route_the_query():
    branch = Branch(source(True, bool), {True: way("yes"), False: way("no")}, pass_input=True)
    assert branch.invoke("q") == "yes 'q'"
